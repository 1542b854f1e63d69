// Saves FILE_COUNT files of FILE_SIZE bytes, renames or begins a later checkpoint, and computes
// while the launcher checks the first. Writes the seconds of both phases to `save` and `compute`.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_SIZE = 1 << 20, FILES_PER_DIRECTORY = 1000 };

static double read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void write_file(const char *path, const char *block, long size) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    for (long written; size > 0; size -= written) {
        written = write(file, block, size < BLOCK_SIZE ? size : BLOCK_SIZE);
        if (written <= 0) perror(path), exit(1);
    }
    close(file);
}

static void record_duration(const char *path, double start_time) {
    char text[32];
    write_file(path, text, snprintf(text, sizeof text, "%f", read_clock() - start_time));
}

int main(int argc, char **argv) {
    if (argc != 4) return fputs("usage: saver FILE_COUNT FILE_SIZE ITERATIONS\n", stderr), 2;
    long file_count = atol(argv[1]), file_size = atol(argv[2]), iteration_count = atol(argv[3]);
    static char block[BLOCK_SIZE];
    char path[64];
    memset(block, 7, sizeof block);

    double start_time = read_clock();
    if (file_count == 1) {
        write_file("draft", block, file_size);
        rename("draft", "ck.1");
    } else {
        mkdir("ck.1", 0755);
        for (long index = 0; index < file_count; index++) {
            snprintf(path, sizeof path, "ck.1/%ld", index / FILES_PER_DIRECTORY);
            if (index % FILES_PER_DIRECTORY == 0) mkdir(path, 0755);
            snprintf(path, sizeof path, "ck.1/%ld/%ld", index / FILES_PER_DIRECTORY, index);
            write_file(path, block, file_size);
        }
        write_file("ck.2", block, 1);
    }
    record_duration("save", start_time);

    start_time = read_clock();
    volatile unsigned long state = 1;
    for (long index = 0; index < iteration_count; index++) state = state * 6364136223846793005 + 1;
    record_duration("compute", start_time);
    return 0;
}
