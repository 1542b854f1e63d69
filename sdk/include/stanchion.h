/* Checkpoints and failure handling for programs that run under Stanchion. See docs/sdk.md.
 *
 * A negative result is an error, and stn_error() describes it. Any thread may call any function;
 * all but stn_rank, stn_size, stn_epoch, stn_beat and stn_abort wait for another thread's call to
 * end. None may be called from a signal handler. Without the launcher the program is a job of one
 * rank. */
#ifndef STANCHION_H
#define STANCHION_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    STN_REFUSED = -1,   /* a wrong argument, a call out of order, or a limit */
    STN_IO = -2,        /* the launcher cannot be reached */
    STN_MISFIT = -3,    /* the checkpoint does not fit the program; the job is being ended */
    STN_NEW_EPOCH = -4, /* failed ranks were replaced: call stn_restore and go on from there */
    STN_FAILED = -5,    /* a rank that the call needs has failed */
    STN_FINISHED = -6,  /* the ranks that the call needs have ended without a failure */
    STN_REVOKED = -7,   /* the group has been revoked */
    STN_NOTHING = -8    /* no such value, or no message yet; it leaves stn_error as it was */
};

/* This thread's last error. The text lasts until its next one. */
const char *stn_error(void);

/* Before or after MPI_Init. It does not wait for the other ranks. */
int stn_join(void);
/* Forgets the protected regions too. To exit without it is no failure. */
int stn_leave(void);
int stn_rank(void);
int stn_size(void);
/* 0 at first. It rises with each recovery. */
int stn_epoch(void);
/* Says that the rank is making progress. */
int stn_beat(void);

/* Makes this memory part of each checkpoint. It must stay valid until the name is protected again
 * or unprotected. */
int stn_protect(const char *name, void *data, size_t bytes);
int stn_unprotect(const char *name);
/* Fills the protected regions and returns 1, or 0 when there is no checkpoint. It may be called
 * again after more regions are protected, say once their sizes have been restored. */
int stn_restore(void);
/* 1 for all ranks at the same call, so all must call it equally often; else 0. */
int stn_checkpoint_due(void);
/* Copies the protected regions, and returns while the launcher makes them safe. All ranks must call
 * it equally often. It first flushes all stdio streams, std::cout, std::clog and gfortran's units. */
int stn_checkpoint(void);
/* Has the whole job started again from the checkpoint of this number, or the newest for 0. */
int stn_request_restart(int checkpoint);

/* Says that this rank's host is about to fail, so that its ranks migrate. `within` is in seconds, or
 * negative if the host may not fail at all. */
int stn_predict_fault(const char *reason, double within);
/* Sets the function that is called before each migration, and returns the previous one. It runs at
 * the end of a call of stn_checkpoint_due, no later than the one that says yes. */
typedef void (*stn_migration_callback)(void);
stn_migration_callback stn_on_migration(stn_migration_callback callback);

/* A group is some of the job's ranks, numbered from 0 in the job's order. Calls take and give ranks
 * in the group's numbering. Groups other than the world, messages and values last for one epoch. */
typedef int stn_group;
enum { STN_WORLD = 0, STN_ANY_SOURCE = -1, STN_MAX_BYTES = 1 << 20 };

int stn_group_rank(stn_group group);
int stn_group_size(stn_group group);
/* Writes each member's rank in the job. */
int stn_group_members(stn_group group, int *ranks);
/* These members, in rising order. Each of them makes the same call, and none waits. */
stn_group stn_subgroup(stn_group group, const int *ranks, int count);
int stn_group_free(stn_group group);

/* Collectives. Each completes once every member has called it, failed or ended. */
int stn_barrier(stn_group group);
/* `all` has room for `bytes` from each member. Returns how many were absent; their places are left
 * as they were. */
int stn_allgather(stn_group group, const void *mine, size_t bytes, void *all);
/* Returns the root's length. */
int stn_broadcast(stn_group group, int root, void *data, size_t bytes);
/* The members that give the same color as this one. */
stn_group stn_split(stn_group group, int color);
/* The members that are still there. It works on a revoked group. */
stn_group stn_shrink(stn_group group);
/* The bitwise AND of the living members' flags. It works on a revoked group. If a member failed
 * before it called, and not all had acknowledged that, all get STN_FAILED. */
int stn_agree(stn_group group, uint32_t *flags);

int stn_put(stn_group group, const char *key, const void *value, size_t bytes);
/* Returns the value's length, or STN_NOTHING. It does not wait for a value. */
int stn_get(stn_group group, const char *key, void *value, size_t capacity);
/* Returns once the launcher holds the message. A sender's messages arrive in order. */
int stn_send(stn_group group, int to, const void *data, size_t bytes);
/* Returns the message's length, and its sender in `source` unless that is null. One that does not
 * fit is refused, and stays. With none waiting, it gives STN_FAILED if `from` has failed, or from
 * STN_ANY_SOURCE if a failure is not acknowledged. */
int stn_receive(stn_group group, int from, void *data, size_t capacity, int *source);
/* The same, but STN_NOTHING in place of waiting and of STN_FINISHED. */
int stn_try_receive(stn_group group, int from, void *data, size_t capacity, int *source);

/* Records the failures known now. They no longer disturb stn_agree or STN_ANY_SOURCE. */
int stn_failure_ack(stn_group group);
/* These two return a count. `ranks` has room for the group's size. */
int stn_failure_get_acked(stn_group group, int *ranks);
int stn_failed(stn_group group, int *ranks);
/* Writes (size + 31) / 32 words, and returns that count. Rank 0 is the highest bit of the first. */
int stn_failed_bits(stn_group group, int acked_only, uint32_t *words);
/* Ends every member's collectives, messages and values in this group with STN_REVOKED. */
int stn_revoke(stn_group group);

/* Called once for each failed rank of the job, at the end of the call that learns of it. It may
 * call this library. The setter returns the previous one. */
typedef void (*stn_fault_callback)(int rank);
stn_fault_callback stn_on_fault(stn_fault_callback callback);
/* Kills these members, and waits until the launcher has dealt with that as with any failure. */
int stn_abort_peers(stn_group group, const int *ranks, int count);
/* Exits, and ends the other ranks as MPI_Abort does. `reason` may be null. */
void stn_abort(int code, const char *reason);

#ifdef __cplusplus
}
#endif
#endif
