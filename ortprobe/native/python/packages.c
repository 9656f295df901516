#include "python/packages.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ledger/hash_table.h"

/* The hash of a file's folder, with the answer in its lowest bit. One word each, so threads share it without a lock. */
static u64 known[1024];

static bool is_metadata_of(const char *entry, const char *package, size_t length) {
    return !strncmp(entry, package, length) && entry[length] == '-' && strstr(entry, ".dist-info");
}

/* It cannot use opendir, which allocates. */
static bool has_metadata(const char *folder, const char *package, size_t length) {
    u64 entries[128];
    bool found = false;
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return false;
    for (long size; !found && (size = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0;)
        for (long at = 0; at < size && !found;) {
            const struct dirent64 *entry = (const struct dirent64 *)((const char *)entries + at);
            found = is_metadata_of(entry->d_name, package, length);
            at += entry->d_reclen;
        }
    close(fd);
    return found;
}

/* `pip install --target` puts a package into any folder, with its metadata beside it. */
static bool is_beside_metadata(const char *file) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    char path[LONGEST_NAME + sizeof "/__init__.py"];
    for (const char *name = file, *end; (end = strchr(name, '/')); name = end + 1) {
        snprintf(path, sizeof path, "%.*s/__init__.py", (int)(end - file), file);
        if (access(path, F_OK)) continue;
        snprintf(path, sizeof path, "%.*s.", (int)(name - file), file);
        return has_metadata(path, name, (size_t)(end - name));
    }
    return false;
}

bool python_is_installed(const char *file) {
    if (strstr(file, "-packages/") || strstr(file, "/lib/python3") || strstr(file, "/lib64/python3")) return true;
    const char *name = strrchr(file, '/');
    if (!name) return !strncmp(file, "<frozen ", 8);
    u64 hash = 0;
    for (const char *letter = file; letter <= name; letter++) hash = mix(hash, (u8)*letter);
    u64 *slot = &known[(hash >> 1) % LENGTH(known)], entry = LOAD(*slot);
    if ((entry ^ hash) >> 1) STORE(*slot, entry = (hash & ~(u64)1) | is_beside_metadata(file));
    return entry & 1;
}
