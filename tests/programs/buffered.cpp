// Leaves output in every kind of C and C++ buffer at a checkpoint, and is then killed.
#include <signal.h>
#include <stanchion.h>
#include <stdio.h>
#include <unistd.h>

#include <iostream>
#include <thread>

int main() {
    std::ios::sync_with_stdio(false);
    if (stn_join() < 0) return 1;
    // A thread that is blocked in a read holds its stream's lock.
    int pipe_ends[2];
    if (pipe(pipe_ends) < 0) return 1;
    FILE *input = fdopen(pipe_ends[0], "r");
    std::thread(fgetc, input).detach();
    while (ftrylockfile(input) == 0) {
        funlockfile(input);
        std::this_thread::yield();
    }
    std::cout << "cout\n";
    printf("printf\n");
    fprintf(fopen("results", "w"), "fprintf\n");
    if (stn_checkpoint() < 0) return 1;
    raise(SIGKILL);
}
