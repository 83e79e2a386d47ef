/* What hooks.c needs from log.c. None of these changes errno. docs/development.md describes the file. */
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These match OPERATIONS in runfile/codes.py. They are stored on disk: add to them, never renumber. */
enum operation {
    OPEN = 1, CLOSE, READ, PREAD, WRITE, PWRITE, SEEK, STAT, FSYNC, MMAP, FOPEN, FCLOSE, FREAD, FWRITE, FSEEK, FFLUSH,
    OPERATIONS
};

/* No process has this descriptor. control.py writes its commands to it, and faulthandler its stacks. */
#define PRIVATE_DESCRIPTOR 0x7ffffff0
#define UNKNOWN (-1)

int64_t log_now(void);

/* Return the number of the file at this path, or 0 if it is not logged. `folder` is as for openat. */
uint64_t log_file(int folder, const char *path);

/* Log a call that began at `start` and ended at `end`. A negative `size` is a failure, whose cause is in errno. */
void log_call(enum operation operation, uint64_t file, int64_t start, int64_t end, int64_t offset, int64_t size);

/* Handle data that was written to PRIVATE_DESCRIPTOR. */
void log_private(const char *data, size_t size);

/* faulthandler files its settings under a signal's number. It gets one that the C library lets no program use, and its
 * handler is never installed. True if this call of sigaction is faulthandler's, and so must go no further.
 */
#define STACK_SIGNAL 32
bool log_takes_handler(const struct sigaction *action, struct sigaction *previous);

/* The log is open while it grows, under a number that the program takes to be free. These go around a call that may
 * close such a number, so that the log is never mistaken for a file that the program opens next.
 */
void log_before_closing(void);
void log_after_closing(void);

/* Read the working folder again, after the program has changed it. */
void log_update_working_folder(void);

/* The child of vfork shares its parent's memory, but not its descriptors. Telling it from the parent takes a system
 * call, which is a third of the cost of a close, so where vfork has a hook, that is made only after one.
 */
#ifdef __x86_64__
#define SEES_VFORK 1
#else
#define SEES_VFORK 0
#endif
void log_before_vfork(void);
bool log_in_vfork_child(void);
