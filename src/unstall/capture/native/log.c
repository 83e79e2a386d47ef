/* Append calls to one mapped file for each process. That takes no system call, and survives _exit, exec and SIGKILL.
 *
 * Any thread or signal handler may come here at any time, so nothing allocates, and no lock is waited for without end.
 * Our own files are handled with bare system calls, which the hooks do not see.
 */
#define _GNU_SOURCE
#include "log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#define MAX_ROWS 10000000 /* 480 MB, and the most that runfile/io_reader.py reads */
#define MIN_GROWTH 512 /* rows; the log grows by a quarter at a time, within these bounds */
#define MAX_GROWTH 16384
#define MAX_WAIT_NS 2000000000 /* the longest wait for another thread, which may be suspended */
#define MAX_PATH 1024
#define MAX_STACK 3072
#define KNOWN_TEXTS 65536
#define MAX_SKIPPED 2048
#define POPULATE_FOR_WRITING 23 /* MADV_POPULATE_WRITE, which older headers lack */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

enum { HEADER = 100, PATH, STACK, TEXT, SAMPLE };

struct row {
    int64_t start, end;
    uint64_t file;
    int64_t offset, size;
    int32_t thread;
    uint16_t spare;
    _Atomic uint16_t operation; /* written last, so that a row is whole or empty */
};
#define TEXT_IN_ROW offsetof(struct row, operation)

static char run_folder[PATH_MAX], working_folder[MAX_PATH], log_path[PATH_MAX + 128];
static atomic_bool is_on, is_growing;
static struct row *rows;
static atomic_long taken = 1, reserved;
static atomic_int closing;
static THREAD_LOCAL int closing_here;
static long process, max_rows;
static THREAD_LOCAL int32_t thread;
static THREAD_LOCAL bool has_vforked;
static uint64_t written[KNOWN_TEXTS];

static THREAD_LOCAL bool expects_handler;
static void (*_Atomic dump_stack)(int);
static struct { uint32_t seen, skip; } sampling[OPERATIONS][256];
static THREAD_LOCAL struct stack_text { size_t size; char text[MAX_STACK]; } *pending_stack;

int64_t log_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

void log_before_vfork(void)
{
    has_vforked = true;
}

bool log_in_vfork_child(void)
{
    if (SEES_VFORK && !has_vforked)
        return false;
    return has_vforked = process && syscall(SYS_getpid) != process;
}

static void name_log(void)
{
    struct utsname system;
    uname(&system);
    for (char *c = system.nodename; *c; c++)
        if (!(*c >= '0' && *c <= '9') && !((*c | 32) >= 'a' && (*c | 32) <= 'z') && *c != '.')
            *c = '_';
    snprintf(log_path, sizeof log_path, "%s/io-%.64s-%ld-%lx.calls", run_folder, system.nodename, process, log_now());
}

/* Under `ulimit -v`, the address space is the program's. */
static long room_for_rows(void)
{
    struct rlimit space;
    rlim_t room = getrlimit(RLIMIT_AS, &space) ? MAX_ROWS : space.rlim_cur / 100 / sizeof *rows;
    return room < MAX_ROWS ? room : MAX_ROWS;
}

static long least(long value, unsigned long limit)
{
    return limit < (unsigned long)value ? (long)limit : value;
}

/* Past `ulimit -f` the kernel would send SIGXFSZ. The program needs the disk too, so a log takes at most a tenth of
 * what is free. Its header can always say that rows are missing.
 */
static long rows_allowed(int file)
{
    long allowed = max_rows;
    struct statfs disk;
    struct rlimit size;
    if (!fstatfs(file, &disk) && disk.f_blocks)
        allowed = least(allowed, 1 + disk.f_bavail * disk.f_bsize / 10 / sizeof *rows);
    return getrlimit(RLIMIT_FSIZE, &size) ? allowed : least(allowed, size.rlim_cur / sizeof *rows);
}

/* A mapped page with no disk behind it is SIGBUS, so each is reserved before it is touched. */
static bool reserve(long count)
{
    long had = reserved, step = had / 4 < MIN_GROWTH ? MIN_GROWTH : had / 4 > MAX_GROWTH ? MAX_GROWTH : had / 4;
    if (!rows) {
        name_log();
        max_rows = room_for_rows();
    }
    int file = syscall(SYS_openat, AT_FDCWD, log_path, O_RDWR | O_CLOEXEC | (rows ? 0 : O_CREAT | O_EXCL), 0666);
    if (file < 0)
        return false;
    long wanted = least(count + step, rows_allowed(file));
    bool has_room = wanted > had && !posix_fallocate(file, had * sizeof *rows, (wanted - had) * sizeof *rows);
    if (has_room && !rows) {
        long place = syscall(SYS_mmap, NULL, max_rows * sizeof *rows, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0L);
        if ((has_room = place != -1))
            rows = (struct row *)place;
    }
    syscall(SYS_close, file);
    if (!has_room)
        return false;
    /* One fault for all the new pages costs less than one for each, and EFAULT says that touching one would be SIGBUS.
     * An old kernel refuses in another way, which does no harm.
     */
    size_t from = had * sizeof *rows & -(size_t)getpagesize();
    if (syscall(SYS_madvise, (char *)rows + from, wanted * sizeof *rows - from, POPULATE_FOR_WRITING) && errno == EFAULT)
        return false;
    if (!had) {
        memcpy(&rows->start, "\x89UNSTALL", 8);
        rows->end = 1; /* the format's version */
        rows->operation = HEADER;
    }
    reserved = wanted;
    return count <= wanted;
}

void log_before_closing(void)
{
    closing_here++;
    closing++;
    for (int64_t until = 0; is_growing; closing++) {
        until = until ? until : log_now() + 2L * MAX_WAIT_NS;
        if (log_now() > until)
            break;
        closing--;
        sched_yield();
    }
}

void log_after_closing(void)
{
    closing--;
    closing_here--;
}

/* A signal handler may have interrupted this thread's own closing, which cannot go on meanwhile. */
static bool others_finish_closing(void)
{
    for (int64_t until = log_now() + MAX_WAIT_NS; closing > closing_here; sched_yield())
        if (log_now() > until)
            return false;
    return true;
}

/* Grow the log, unless another thread is doing so. Signals are blocked, since a handler here would wait for itself. */
static __attribute__((noinline)) void grow(long count)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    if (is_on && !atomic_exchange(&is_growing, true)) {
        if (count > reserved && !(others_finish_closing() && reserve(count)))
            is_on = false;
        is_growing = false;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Return `count` consecutive free rows, or NULL if there is no room. The header counts these failures. */
static struct row *take_rows(long count)
{
    long first = atomic_fetch_add_explicit(&taken, count, memory_order_relaxed);
    for (int64_t until = 0; first + count > reserved; sched_yield()) {
        grow(first + count);
        until = until ? until : log_now() + MAX_WAIT_NS;
        if (first + count > reserved && (!is_on || log_now() > until)) {
            if (reserved)
                rows->size++;
            return NULL;
        }
    }
    return rows + first;
}

static uint64_t *written_slot(uint64_t number)
{
    return &written[(number >> 16) % KNOWN_TEXTS];
}

/* Write a path or a stack, unless this process or the one that it was forked from is known to have done so. */
static void add_text(uint16_t kind, uint64_t number, const char *text, size_t size)
{
    uint64_t *known = written_slot(number);
    struct row *row = *known == number ? NULL : take_rows(1 + (size + TEXT_IN_ROW - 1) / TEXT_IN_ROW);
    if (!row)
        return;
    *known = number;
    struct row *piece = row + 1;
    for (size_t at = 0; at < size; at += TEXT_IN_ROW, piece++) {
        memcpy(piece, text + at, size - at < TEXT_IN_ROW ? size - at : TEXT_IN_ROW);
        atomic_store_explicit(&piece->operation, TEXT, memory_order_relaxed);
    }
    row->file = number;
    row->size = size;
    atomic_store_explicit(&row->operation, kind, memory_order_release);
}

#define STARTS(path, text) (!strncmp(path, text, sizeof text - 1))

/* Code, the system's own files and unstall's are no part of the data. */
static bool is_data(const char *path, const char *suffix)
{
    if (STARTS(path, "/proc/") || STARTS(path, "/sys/") || STARTS(path, "/etc/") || STARTS(path, "/usr/lib"))
        return false;
    if (STARTS(path, "/dev/") && !STARTS(path, "/dev/shm/"))
        return false;
    if (!strcmp(suffix, ".py") || !strcmp(suffix, ".pyc") || !strcmp(suffix, ".so") || !strcmp(suffix, ".events"))
        return false;
    size_t folder = strrchr(path, '/') - path;
    if (!strncmp(path, run_folder, folder) && !run_folder[folder])
        return false;
    return !strstr(path, "/lib/python") && !strstr(path, "-packages/") && !strstr(path, "/__pycache__")
        && !strstr(path, "/pyvenv.cfg");
}

static uint64_t hash(const char *text, size_t size)
{
    uint64_t sum = size;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        size - at < 8 ? memcpy(&word, text + at, size - at) : memcpy(&word, text + at, 8);
        sum = (sum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
        sum ^= sum >> 29;
    }
    sum *= UINT64_C(0xbf58476d1ce4e5b9);
    return sum ^ sum >> 32;
}

static size_t copy_folder_path(int folder, char *path)
{
    if (folder == AT_FDCWD)
        return (char *)mempcpy(path, working_folder, strnlen(working_folder, MAX_PATH - 2)) - path;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    long size = syscall(SYS_readlinkat, AT_FDCWD, link, path, MAX_PATH - 2);
    return size > 0 ? size : 0;
}

/* Programs try URLs as paths. Mask the rest from the colon of a path that is not there, and from any query. */
static size_t mask_url(char *path, size_t size, bool failed)
{
    char *query = strchr(path, '?'), *end = failed ? strchr(path, ':') : NULL;
    if (query && query[1 + strcspn(query + 1, "=/")] == '=' && (!end || query < end))
        end = query;
    if (!end)
        return size;
    size = end + 1 - path;
    return (size + 4 <= MAX_PATH ? stpcpy(end + 1, "***") : stpcpy(end, "")) - path;
}

uint64_t log_file(int folder, const char *requested)
{
    int error = errno;
    if (!is_on || !requested || error == EFAULT)
        return 0;
    char path[MAX_PATH];
    size_t size = 0;
    if (*requested != '/') {
        size = copy_folder_path(folder, path);
        path[size++] = '/';
    }
    size_t length = strnlen(requested, MAX_PATH - 1 - size);
    memcpy(path + size, requested, length);
    path[size += length] = 0;
    size = mask_url(path, size, error != 0);
    const char *dot = strrchr(strrchr(path, '/'), '.'), *suffix = dot ? dot : path + size;
    /* The low byte tells kinds of file apart, for the sampling of stacks. */
    uint64_t file = (hash(path, size) | 1) << 8 | (hash(suffix, path + size - suffix) & 255);
    if (*written_slot(file) != file) {
        if (is_data(path, suffix))
            add_text(PATH, file, path, size);
        else
            file = 0;
    }
    errno = error;
    return file;
}

/* faulthandler can show this thread's frames without the GIL. Its handler is called directly: no signal is sent. */
static __attribute__((noinline)) void add_stack(long row)
{
    void (*dump)(int) = dump_stack;
    if (!dump || pending_stack || log_in_vfork_child())
        return;
    struct stack_text stack;
    stack.size = 0;
    pending_stack = &stack;
    dump(STACK_SIGNAL);
    pending_stack = NULL;
    /* Each process names its own stacks, so that its log can be read alone. */
    uint64_t number = (hash(stack.text, stack.size) ^ hash((const char *)&process, sizeof process)) | 1;
    add_text(STACK, number, stack.text, stack.size);
    struct row *sample = take_rows(1);
    if (sample) {
        sample->file = number, sample->offset = row;
        atomic_store_explicit(&sample->operation, SAMPLE, memory_order_release);
    }
}

/* Sample the first calls of each kind, and then ever fewer. Never a close: its frame may be in teardown. */
static bool wants_stack(enum operation operation, uint64_t file, int64_t now)
{
    __auto_type kind = &sampling[operation][file & 255];
    if (!dump_stack || operation == CLOSE || operation == FCLOSE)
        return false;
    kind->seen += kind->seen < 2 * MAX_SKIPPED;
    if (kind->skip && kind->skip <= MAX_SKIPPED) {
        kind->skip--;
        return false;
    }
    kind->skip = hash((const char *)&now, sizeof now) % (kind->seen / 2 + 1);
    return true;
}

void log_call(enum operation operation, uint64_t file, int64_t start, int64_t end, int64_t offset, int64_t size)
{
    int error = errno;
    struct row *row = is_on ? take_rows(1) : NULL;
    if (row) {
        if (!thread)
            thread = syscall(SYS_gettid);
        row->start = start, row->end = end, row->file = file, row->thread = thread;
        row->offset = offset, row->size = size < 0 ? -error : size;
        atomic_store_explicit(&row->operation, operation, memory_order_release);
        if (wants_stack(operation, file, end))
            add_stack(row - rows);
    }
    errno = error;
}

void log_update_working_folder(void)
{
    int error = errno;
    if (!log_in_vfork_child() && syscall(SYS_getcwd, working_folder, sizeof working_folder - 1) < 0)
        strcpy(working_folder, "/?");
    errno = error;
}

static void turn_on(const char *folder, size_t size)
{
    if (!*run_folder && size && size < sizeof run_folder) {
        memcpy(run_folder, folder, size);
        is_on = true;
    }
}

/* A command is the run's folder, after which faulthandler registers, or a zero byte to stop taking stacks. */
void log_private(const char *data, size_t size)
{
    if (pending_stack) {
        size = size < MAX_STACK - pending_stack->size ? size : MAX_STACK - pending_stack->size;
        memcpy(pending_stack->text + pending_stack->size, data, size);
        pending_stack->size += size;
    } else if (size && *data) {
        expects_handler = true;
        if (*data == '/')
            turn_on(data, size);
    } else {
        dump_stack = NULL;
    }
}

/* This stands for the previous handler, which faulthandler hands back as it shuts down. */
static void no_handler(int number)
{
}

bool log_takes_handler(const struct sigaction *action, struct sigaction *previous)
{
    if (action->sa_handler == no_handler) {
        dump_stack = NULL;
        return true;
    }
    if (!expects_handler || !previous)
        return false;
    expects_handler = false;
    dump_stack = action->sa_handler;
    *previous = (struct sigaction){.sa_handler = no_handler};
    return true;
}

static void after_fork(void)
{
    if (rows)
        syscall(SYS_munmap, rows, max_rows * sizeof *rows);
    rows = NULL;
    taken = 1;
    reserved = thread = 0;
    closing = closing_here;
    is_growing = false;
    is_on = *run_folder;
    process = syscall(SYS_getpid);
    memset(sampling, 0, sizeof sampling);
}

static __attribute__((constructor)) void start(void)
{
    int error = errno;
    const char *folder = getenv("UNSTALL_RUN");
    process = syscall(SYS_getpid);
    log_update_working_folder();
    pthread_atfork(NULL, NULL, after_fork);
    if (folder)
        turn_on(folder, strlen(folder));
    errno = error;
}
