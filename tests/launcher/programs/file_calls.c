/* Makes known file calls in the working folder, and prints what each returned, with errno. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(call) (errno = EDOM, result = (long)(call), printf("%s %ld %d\n", #call, result, errno), result)

static int shared;
static volatile long interrupts;

static void *read_often(void *unused)
{
    char byte;
    for (int at = 0; at < 20000; at++)
        if (pread(shared, &byte, 1, at % 1000) != 1)
            abort();
    return unused;
}

static void interrupt(int unused)
{
    char bytes[2];
    __atomic_add_fetch(&interrupts, pread(shared, bytes, 2, 0) == 2, __ATOMIC_RELAXED);
}

int main(int count, char **words)
{
    char data[1000] = {0};
    long result;
    struct stat status;
    if (count > 1)
        return pread(open("after_exec", O_RDONLY), data, 7, 0) != 7;

    int file = SHOW(open("posix", O_RDWR | O_CREAT, 0640));
    SHOW(write(file, data, 1000));
    SHOW(fsync(file));
    SHOW(lseek(file, 100, SEEK_SET));
    SHOW(read(file, data, 50));
    SHOW(read(dup(file), data, 30));
    SHOW(pread(file, data, 500, 900));
    SHOW(fstat(file, &status) + (status.st_mode & 0777));
    SHOW(mmap(NULL, 1000, PROT_READ, MAP_SHARED, file, 0) == MAP_FAILED);
    SHOW(lseek(file, -1, SEEK_SET));
    pid_t child = vfork();
    if (!child)
        _exit(close(file));
    SHOW(pwrite(file, data, 10, 2000));
    SHOW(close(file));
    SHOW(read(file, data, 1));
    SHOW(open("missing", O_RDONLY));
    SHOW(stat((char *)(long)count, &status));

    FILE *stream = fopen("stdio", "w+");
    SHOW(fwrite(data, 10, 30, stream));
    SHOW(fseek(stream, 200, SEEK_SET));
    SHOW(fread(data, 4, 100, stream));
    SHOW(fclose(stream));
    SHOW(fread(data, 1, 4, fmemopen(data + 500, 8, "r")));

    shared = open("shared", O_RDONLY);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    pthread_t threads[4];
    for (int at = 0; at < 4; at++)
        pthread_create(&threads[at], NULL, read_often, NULL);
    if (!(child = fork())) {
        read_often(NULL);
        execl(words[0], words[0], "again", NULL);
    }
    for (int at = 0; at < 4; at++)
        pthread_join(threads[at], NULL);
    signal(SIGALRM, SIG_IGN);
    int exit_status;
    waitpid(child, &exit_status, 0);
    fprintf(stderr, "interrupts %ld\n", interrupts);
    fflush(stdout);
    if (!exit_status)
        raise(SIGKILL);
}
