/* Stand in front of the C library's file functions, for 64-bit Linux. Each calls the real one, and keeps its errno.
 *
 * A hook has a name of its own in C and the library's name only as its symbol, so that no header's macro or inline
 * version of that function gets in the way.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "log.h"

_Static_assert(sizeof(long) == 8, "the functions with and without 64 in their names must be the same");

#define MAX_DESCRIPTORS (1 << 20)
#define CLOSES_ONLY_ON_EXEC 4 /* CLOSE_RANGE_CLOEXEC, which older headers lack */

struct real { const char *name; void *function; };
static struct followed { uint64_t file; int64_t offset; } descriptors[MAX_DESCRIPTORS];
static int highest;

static long missing(void)
{
    errno = ENOSYS;
    return -1;
}

static void *resolve(struct real *real)
{
    int error = errno;
    void *address = dlsym(RTLD_NEXT, real->name);
#ifdef __GLIBC__
    /* glibc keeps some functions, such as __xstat, only under an old version. */
    address = address ? address : dlvsym(RTLD_NEXT, real->name, "GLIBC_2.2.5");
    address = address ? address : dlvsym(RTLD_NEXT, real->name, "GLIBC_2.17");
#endif
    if (!address)
        dlerror();
    errno = error;
    return real->function = address ? address : (void *)missing;
}

/* dlsym is not safe in a signal handler, so all are looked up at the start. Another library's start may come sooner. */
static __attribute__((constructor)) void resolve_all(void)
{
    extern struct real __start_reals[], __stop_reals[];
    for (struct real *real = __start_reals; real < __stop_reals; real++)
        resolve(real);
}

#define HOOK(type, name, ...) \
    static struct real real_##name __attribute__((section("reals"), used, aligned(16))) = {#name, NULL}; \
    __attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
    type hook_##name(__VA_ARGS__)
#define REAL(name) ((__typeof__(&hook_##name))(real_##name.function ? real_##name.function : resolve(&real_##name)))
#define ALL(...) __VA_ARGS__

static struct followed followed(int number)
{
    return (unsigned)number < MAX_DESCRIPTORS ? descriptors[number] : (struct followed){0, 0};
}

static void follow(int number, struct followed what)
{
    if ((unsigned)number < MAX_DESCRIPTORS) {
        descriptors[number] = what;
        highest = number > highest ? number : highest;
    }
}

static void forget(int number)
{
    if (followed(number).file && !log_in_vfork_child())
        descriptors[number].file = 0;
}

static int stream_fd(FILE *stream)
{
    int error = errno, number = stream ? fileno_unlocked(stream) : -1;
    errno = error;
    return number;
}

/* Opening, and other calls that take a path. */

static uint64_t log_path(enum operation operation, int folder, const char *path, int64_t start, bool failed)
{
    int64_t end = log_now();
    int error = errno;
    errno = failed ? error : 0; /* an earlier EFAULT says nothing of this path */
    uint64_t file = log_file(folder, path);
    errno = error;
    if (file)
        log_call(operation, file, start, end, UNKNOWN, -failed);
    return file;
}

static int opened(enum operation operation, int folder, const char *path, bool appends, int64_t start, int number)
{
    follow(number, (struct followed){log_path(operation, folder, path, start, number < 0), appends ? UNKNOWN : 0});
    return number;
}

#define OPENS(name, folder, flags, parameters, arguments) \
    HOOK(int, name, ALL parameters) \
    { \
        int64_t start = log_now(); \
        return opened(OPEN, folder, path, (flags) & O_APPEND, start, REAL(name) arguments); \
    }
#define MODE ({ \
    va_list rest; \
    va_start(rest, flags); \
    int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
    va_end(rest); \
    mode; \
})
#define OPENS_STREAM(name, parameters, arguments, first) \
    HOOK(FILE *, name, ALL parameters) \
    { \
        int64_t start = log_now(); \
        first; \
        FILE *result = REAL(name) arguments; \
        opened(FOPEN, AT_FDCWD, path, result && *mode == 'a', start, stream_fd(result)); \
        return result; \
    }
#define STATS(name, folder, parameters, arguments) \
    HOOK(int, name, ALL parameters) \
    { \
        int64_t start = log_now(); \
        int result = REAL(name) arguments; \
        if (!path || (result < 0 && errno == EFAULT) || *path) \
            log_path(STAT, folder, path, start, result < 0); \
        else if (followed(folder).file) \
            log_call(STAT, followed(folder).file, start, log_now(), UNKNOWN, result); \
        return result; \
    }

/* Calls on a descriptor or a stream. `size` is what the call moved, and `after` may look at it. */

#define TIMED(type, name, operation, descriptor, offset, size, parameters, arguments, after) \
    HOOK(type, name, ALL parameters) \
    { \
        int number_ = descriptor; \
        struct followed was = followed(number_); \
        if (!was.file) \
            return REAL(name) arguments; \
        int64_t start = log_now(); \
        type result = REAL(name) arguments; \
        int64_t end = log_now(), moved = size; \
        after; \
        log_call(operation, was.file, start, end, offset, moved); \
        return result; \
    }
#define ADVANCE if (moved > 0 && was.offset >= 0) descriptors[number_].offset = was.offset + moved
#define MOVES(name, operation, parameters, arguments) \
    TIMED(ssize_t, name, operation, fd, was.offset, result, parameters, arguments, ADVANCE)
#define MOVES_AT(name, operation, parameters, arguments) \
    TIMED(ssize_t, name, operation, fd, at < 0 ? was.offset : at, result, parameters, arguments, if (at < 0) ADVANCE)
#define STREAMS(type, name, operation, size, parameters, arguments) \
    TIMED(type, name, operation, stream_fd(stream), was.offset, size, parameters, arguments, ADVANCE)
#define SIMPLE(name, operation, descriptor, parameters, arguments) \
    TIMED(int, name, operation, descriptor, UNKNOWN, -(result < 0), parameters, arguments, )
#define SEEKS(type, name, operation, descriptor, place, parameters, arguments) \
    TIMED(type, name, operation, descriptor, descriptors[number_].offset, -(result < 0), parameters, arguments, \
          if (result >= 0 && was.offset >= 0) descriptors[number_].offset = place)

static int64_t stream_pos(FILE *stream)
{
    int error = errno;
    int64_t place = ftello(stream);
    errno = error;
    return place;
}

#define IN_BOTH_WIDTHS(w) \
    OPENS(open##w, AT_FDCWD, flags, (const char *path, int flags, ...), (path, flags, MODE)) \
    OPENS(openat##w, fd, flags, (int fd, const char *path, int flags, ...), (fd, path, flags, MODE)) \
    OPENS(__open##w##_2, AT_FDCWD, flags, (const char *path, int flags), (path, flags)) \
    OPENS(__openat##w##_2, fd, flags, (int fd, const char *path, int flags), (fd, path, flags)) \
    OPENS(creat##w, AT_FDCWD, 0, (const char *path, mode_t mode), (path, mode)) \
    OPENS_STREAM(fopen##w, (const char *path, const char *mode), (path, mode), ) \
    OPENS_STREAM(freopen##w, (const char *path, const char *mode, FILE *old), (path, mode, old), \
                 forget(stream_fd(old))) \
    STATS(stat##w, AT_FDCWD, (const char *path, void *out), (path, out)) \
    STATS(lstat##w, AT_FDCWD, (const char *path, void *out), (path, out)) \
    STATS(fstatat##w, fd, (int fd, const char *path, void *out, int flags), (fd, path, out, flags)) \
    STATS(__xstat##w, AT_FDCWD, (int v, const char *path, void *out), (v, path, out)) \
    STATS(__lxstat##w, AT_FDCWD, (int v, const char *path, void *out), (v, path, out)) \
    STATS(__fxstatat##w, fd, (int v, int fd, const char *path, void *out, int flags), (v, fd, path, out, flags)) \
    SIMPLE(fstat##w, STAT, fd, (int fd, void *out), (fd, out)) \
    SIMPLE(__fxstat##w, STAT, fd, (int v, int fd, void *out), (v, fd, out)) \
    MOVES_AT(pread##w, PREAD, (int fd, void *data, size_t size, off_t at), (fd, data, size, at)) \
    MOVES_AT(__pread##w##_chk, PREAD, (int fd, void *data, size_t size, off_t at, size_t room), \
             (fd, data, size, at, room)) \
    MOVES_AT(preadv##w, PREAD, (int fd, void *parts, int count, off_t at), (fd, parts, count, at)) \
    MOVES_AT(pwrite##w, PWRITE, (int fd, void *data, size_t size, off_t at), (fd, data, size, at)) \
    MOVES_AT(pwritev##w, PWRITE, (int fd, void *parts, int count, off_t at), (fd, parts, count, at)) \
    SEEKS(off_t, lseek##w, SEEK, fd, result, (int fd, off_t to, int from), (fd, to, from)) \
    SEEKS(int, fseeko##w, FSEEK, stream_fd(stream), stream_pos(stream), (FILE *stream, off_t to, int from), \
          (stream, to, from)) \
    MAPS(mmap##w) \
    CONTROLS(fcntl##w)

/* An allocator maps memory before anything can be looked up, since looking up may allocate. */
#define MAPS(name) \
    HOOK(void *, name, void *place, size_t size, int protection, int flags, int fd, off_t at) \
    { \
        uint64_t file = flags & MAP_ANONYMOUS ? 0 : followed(fd).file; \
        if (!real_##name.function) \
            return (void *)syscall(SYS_mmap, place, size, (long)protection, (long)flags, (long)fd, at); \
        int64_t start = file ? log_now() : 0; \
        void *result = REAL(name)(place, size, protection, flags, fd, at); \
        if (file) \
            log_call(MMAP, file, start, log_now(), at, result == MAP_FAILED ? -1 : (int64_t)size); \
        return result; \
    }

static int copied(int from, int to)
{
    if (to >= 0 && (followed(from).file || followed(to).file) && !log_in_vfork_child())
        follow(to, followed(from));
    return to;
}

#define CONTROLS(name) \
    HOOK(int, name, int fd, int command, ...) \
    { \
        va_list rest; \
        va_start(rest, command); \
        int result = REAL(name)(fd, command, va_arg(rest, void *)); \
        va_end(rest); \
        return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? copied(fd, result) : result; \
    }

IN_BOTH_WIDTHS()
IN_BOTH_WIDTHS(64)

STATS(statx, fd, (int fd, const char *path, int flags, unsigned mask, void *out), (fd, path, flags, mask, out))
MOVES(read, READ, (int fd, void *data, size_t size), (fd, data, size))
MOVES(__read_chk, READ, (int fd, void *data, size_t size, size_t room), (fd, data, size, room))
MOVES(readv, READ, (int fd, void *parts, int count), (fd, parts, count))
MOVES(writev, WRITE, (int fd, void *parts, int count), (fd, parts, count))
MOVES_AT(preadv2, PREAD, (int fd, void *parts, int count, off_t at, int flags), (fd, parts, count, at, flags))
MOVES_AT(preadv64v2, PREAD, (int fd, void *parts, int count, off_t at, int flags), (fd, parts, count, at, flags))
MOVES_AT(pwritev2, PWRITE, (int fd, void *parts, int count, off_t at, int flags), (fd, parts, count, at, flags))
MOVES_AT(pwritev64v2, PWRITE, (int fd, void *parts, int count, off_t at, int flags), (fd, parts, count, at, flags))
SIMPLE(fsync, FSYNC, fd, (int fd), (fd))
SIMPLE(fdatasync, FSYNC, fd, (int fd), (fd))

#define ITEMS (void *data, size_t size, size_t count, FILE *stream), (data, size, count, stream)
#define CHECKED_ITEMS \
    (void *data, size_t room, size_t size, size_t count, FILE *stream), (data, room, size, count, stream)
#define EXPANDED(macro, ...) macro(__VA_ARGS__)
EXPANDED(STREAMS, size_t, fread, FREAD, result * size, ITEMS)
EXPANDED(STREAMS, size_t, fread_unlocked, FREAD, result * size, ITEMS)
EXPANDED(STREAMS, size_t, __fread_chk, FREAD, result * size, CHECKED_ITEMS)
EXPANDED(STREAMS, size_t, __fread_unlocked_chk, FREAD, result * size, CHECKED_ITEMS)
EXPANDED(STREAMS, size_t, fwrite, FWRITE, result * size, ITEMS)
EXPANDED(STREAMS, size_t, fwrite_unlocked, FWRITE, result * size, ITEMS)
STREAMS(char *, fgets, FREAD, result ? strlen(result) : 0, (char *line, int size, FILE *stream), (line, size, stream))
STREAMS(char *, __fgets_chk, FREAD, result ? strlen(result) : 0, (char *line, size_t room, int size, FILE *stream),
        (line, room, size, stream))
STREAMS(ssize_t, getline, FREAD, result < 0 ? 0 : result, (char **line, size_t *room, FILE *stream),
        (line, room, stream))
STREAMS(ssize_t, getdelim, FREAD, result < 0 ? 0 : result, (char **line, size_t *room, int last, FILE *stream),
        (line, room, last, stream))
STREAMS(ssize_t, __getdelim, FREAD, result < 0 ? 0 : result, (char **line, size_t *room, int last, FILE *stream),
        (line, room, last, stream))
STREAMS(int, fputs, FWRITE, result < 0 ? -1 : (int64_t)strlen(text), (const char *text, FILE *stream), (text, stream))
SEEKS(int, fseek, FSEEK, stream_fd(stream), stream_pos(stream), (FILE *stream, long to, int from),
      (stream, to, from))
SIMPLE(fflush, FFLUSH, stream_fd(stream), (FILE *stream), (stream))

HOOK(ssize_t, write, int fd, const void *data, size_t size)
{
    if (fd == PRIVATE_DESCRIPTOR) {
        log_private(data, size);
        return size;
    }
    struct followed was = followed(fd);
    int64_t start = was.file ? log_now() : 0;
    ssize_t moved = REAL(write)(fd, data, size);
    if (was.file) {
        log_call(WRITE, was.file, start, log_now(), was.offset, moved);
        if (moved > 0 && was.offset >= 0)
            descriptors[fd].offset = was.offset + moved;
    }
    return moved;
}

HOOK(int, sigaction, int number, const struct sigaction *action, struct sigaction *previous)
{
    if (number == STACK_SIGNAL && action && log_takes_handler(action, previous))
        return 0;
    return REAL(sigaction)(number, action, previous);
}

/* Wrap a call that may close a descriptor that the program does not have. */
#define CLOSING(call) ({ \
    log_before_closing(); \
    int result_ = call; \
    log_after_closing(); \
    result_; \
})

/* A descriptor is forgotten before it is closed, since another thread may be given its number at once. */

#define CLOSES(name, operation, type, descriptor) \
    HOOK(int, name, type it) \
    { \
        int number = descriptor; \
        uint64_t file = followed(number).file; \
        if (!file || log_in_vfork_child()) \
            return CLOSING(REAL(name)(it)); \
        descriptors[number].file = 0; \
        int64_t start = log_now(); \
        int result = REAL(name)(it); \
        log_call(operation, file, start, log_now(), UNKNOWN, -(result < 0)); \
        return result; \
    }

CLOSES(close, CLOSE, int, it)
CLOSES(fclose, FCLOSE, FILE *, stream_fd(it))
CLOSES(closedir, CLOSE, DIR *, it ? dirfd(it) : -1)

static void forget_range(unsigned first, unsigned last)
{
    for (unsigned number = first; number <= last && number <= (unsigned)highest; number++)
        forget(number);
}

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
    if (!(flags & CLOSES_ONLY_ON_EXEC))
        forget_range(first, last);
    return CLOSING(REAL(close_range)(first, last, flags));
}

HOOK(void, closefrom, int first)
{
    forget_range(first, -1);
    log_before_closing();
    REAL(closefrom)(first);
    log_after_closing();
}

HOOK(int, dup, int fd) { return copied(fd, REAL(dup)(fd)); }
HOOK(int, dup2, int fd, int to) { return copied(fd, CLOSING(REAL(dup2)(fd, to))); }
HOOK(int, dup3, int fd, int to, int flags) { return copied(fd, CLOSING(REAL(dup3)(fd, to, flags))); }

static int after_chdir(int result)
{
    log_update_working_folder();
    return result;
}

HOOK(int, chdir, const char *path) { return after_chdir(REAL(chdir)(path)); }
HOOK(int, fchdir, int fd) { return after_chdir(REAL(fchdir)(fd)); }

#if SEES_VFORK
static struct real real_vfork __attribute__((section("reals"), used, aligned(16))) = {"vfork", NULL};

__attribute__((used)) void *before_vfork(void)
{
    log_before_vfork();
    return real_vfork.function ? real_vfork.function : resolve(&real_vfork);
}

/* vfork returns twice on one stack, so its hook must leave no frame there. */
__asm__(".pushsection .text; .globl vfork; .type vfork, @function\n"
        "vfork: endbr64; push %rax; call before_vfork; pop %rcx; jmp *%rax\n"
        ".popsection");
#endif
