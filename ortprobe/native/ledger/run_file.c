#include "ledger/run_file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include "ledger/intern.h"
#include "ledger/thread.h"

enum { FILE_SIZE = MOST_RUNS * sizeof(run_copy) };

/* `tried_in` is the process that has tried to make the file, and `made_in` the one in which `copies` is mapped. */
static u32 tried_in, made_in;
static run_copy *copies;
/* The call and the model whose entries each copy has. It belongs to the thread that has the record. */
static u64 described[MOST_RUNS];

/* The file may be on any disk, where a store could raise SIGBUS. So the kernel writes it, and can only fail. */
static bool put(void *to, const void *from, size_t bytes) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    struct iovec source = {(void *)from, bytes}, target = {to, bytes};
    return process_vm_writev((pid_t)ledger->pid, &source, 1, &target, 1, 0) == (ssize_t)bytes;
}

static COLD void make_file(void) {
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    struct rlimit most;
    if (getrlimit(RLIMIT_FSIZE, &most) || most.rlim_cur < FILE_SIZE) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/runs/%u.ledger-runs", storage_folder(), ledger->pid);
    unlink(path); /* that of the program before an exec */
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd < 0) return;
    void *memory = ftruncate(fd, FILE_SIZE) ? MAP_FAILED : mmap(NULL, FILE_SIZE, PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (memory == MAP_FAILED) return;
    madvise(memory, FILE_SIZE, MADV_DONTFORK);
    madvise(memory, FILE_SIZE, MADV_RANDOM); /* or a fault would read ahead */
    copies = memory;
    for (size_t i = 0; i < MOST_RUNS; i++) described[i] = 0;
    PUBLISH(made_in, ledger->pid);
}

static run_copy *copy_of(const run_record *record) {
    return LOAD(gate.open) && OBSERVE(made_in) == ledger->pid ? &copies[record - ledger->runs] : NULL;
}

/* The entries of one copy, as they are gathered. */
typedef struct {
    u32 ids[COPIED_ENTRIES];
    u32 count;
} entry_list;

static void add(entry_list *list, u32 id) {
    for (u32 i = 0; i < list->count; i++)
        if (list->ids[i] == id) return;
    if (id && list->count < COPIED_ENTRIES - 1) list->ids[list->count++] = id;
}

static COLD bool put_entries(run_copy *copy, const run_record *record) {
    entry_list list = {0};
    add(&list, record->model);
    for (u32 call = record->call; call; call = key_of(call)->call) {
        const site_key *key = key_of(call);
        u32 own[] = {call, key->function, key->runtime, key->place};
        for (size_t i = 0; i < LENGTH(own); i++) add(&list, own[i]);
        for (u8 i = 0; i < key->depth; i++) add(&list, (u32)(key->frames[i] >> OFFSET_BITS));
    }
    struct iovec parts[1 + COPIED_ENTRIES] = {{list.ids, sizeof list.ids}};
    for (u32 i = 0; i < list.count; i++) {
        log_entry *entry = entry_at(list.ids[i]);
        parts[1 + i] = (struct iovec){entry, sizeof *entry + entry->state_size + entry->key_size};
    }
    KEEP_ERRNO_AND_DEFER_CANCEL;
    struct iovec target = {copy->ids, sizeof copy->ids + sizeof copy->entries};
    return process_vm_writev((pid_t)ledger->pid, parts, 1 + list.count, &target, 1, 0) > 0;
}

void run_file_begin(const run_record *record) {
    /* The exchange settles which of two threads makes it. */
    if (UNLIKELY(LOAD(tried_in) != ledger->pid) &&
        __atomic_exchange_n(&tried_in, ledger->pid, __ATOMIC_RELAXED) != ledger->pid)
        make_file();
    run_copy *copy = copy_of(record);
    if (!copy) return;
    u64 *has = &described[copy - copies], wanted = (u64)record->call << 32 | record->model;
    if (*has != wanted) *has = put_entries(copy, record) ? wanted : 0;
    if (*has) put(&copy->run, record, sizeof *record);
}

void run_file_update(const run_record *record, size_t bytes) {
    run_copy *copy = copy_of(record);
    if (copy) put(&copy->run, record, bytes);
}
