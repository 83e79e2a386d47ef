/* One thread reads a file, which makes the log of `--io` grow. Another closes every other descriptor over and over,
 * and opens its own under those numbers. Prints how often one of its own was closed or written to by someone else.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_bool done;
static int data;

static void *read_much(void *unused)
{
    char byte;
    for (int count = 0; count < 500000; count++)
        pread(data, &byte, 1, 0);
    done = 1;
    return unused;
}

int main(void)
{
    pthread_t reader;
    int harmed = 0;
    data = open("data", O_RDONLY | O_CREAT, 0666);
    pthread_create(&reader, NULL, read_much, NULL);
    for (int turn = 0; !done; turn++) {
        if (turn % 2)
            close(data + 1), close(data + 2);
        else
            closefrom(data + 1);
        struct stat status;
        int own = memfd_create("own", 0);
        for (int look = 0; look < 20; look++)
            harmed += fstat(own, &status) || status.st_size;
        close(own);
        usleep(1);
    }
    pthread_join(reader, NULL);
    printf("%d\n", harmed);
}
