#include "calls/node_layout.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "arch/arch.h"
#include "arch/seccomp.h"
#include "calls/valgrind.h"

/* No more than a page, so that what is readable at both ends is readable throughout. */
enum { LONGEST = 4096 };
/* An OpKernelInfo has about ten words. */
enum { LARGEST_INFO = 256 };

/* How an OpKernelInfo begins. `context` points further into the object, at a second pointer to the node. */
typedef struct {
    const word *context, *node, *definition;
} kernel_info;

/* libstdc++ has two std::strings. The old one is a pointer, with the length three words before the characters.
 * The new one is a pointer, the length, and two more words. */
enum { OLD_STRING = 1, NEW_STRING = 4, OLD_HEADER = 3 };

/* The kernel reads the set of signals before it refuses the request. */
static bool is_readable_as_signal_set(word address) {
    return arch_system_call(SYS_rt_sigprocmask, (word)-1, address & ~(word)7, 0, sizeof(word)) == -EINVAL && address > 7;
}

static bool has_readable_ends(word start, size_t size) {
    return is_readable_as_signal_set(start) && is_readable_as_signal_set(start + size - 1);
}

static bool can_read(const void *start, size_t size, bool trusted) {
    if (trusted) return true;
    if (has_seccomp_filter() && !valgrind_listens) return has_readable_ends((word)start, size);
    char bytes[2];
    struct iovec to = {bytes, 2}, ends[2] = {{(void *)start, 1}, {(char *)start + size - 1, 1}};
    int saved = errno;
    ssize_t got = process_vm_readv(getpid(), &to, 1, ends, 2, 0);
    bool readable = got == 2;
    /* A sandbox may lack that call. The other way is second, because valgrind objects to it. */
    if (got < 0 && errno != EFAULT) readable = has_readable_ends((word)start, size);
    errno = saved;
    return readable;
}

static bool read_string(const word *string, size_t words, bool trusted, node_text *text) {
    if (!can_read(string, words * sizeof(word), trusted)) return false;
    const word *length = words == OLD_STRING ? (const word *)string[0] - OLD_HEADER : &string[1];
    if (!can_read(length, sizeof *length, trusted) || *length >= LONGEST) return false;
    *text = (node_text){(const char *)string[0], (u32)*length};
    return can_read(text->start, text->length + 1, trusted) && !text->start[text->length];
}

static u64 hash_text(u64 hash, node_text text) {
    u64 part = 0;
    u32 at = 0;
    for (; at + sizeof part <= text.length; at += sizeof part) {
        memcpy(&part, text.start + at, sizeof part);
        hash = mix(hash, part);
    }
    for (part = text.length; at < text.length; at++) part = part << 8 | (u8)text.start[at];
    return mix(hash + text.length, part);
}

/* A Node begins with its index, name and operator. A KernelDef begins with the operator too. */
bool node_read(word address, bool trusted, node_names *names) {
    const kernel_info *info = (const kernel_info *)address;
    if (!can_read(info, sizeof *info, trusted) || (word)info->context - address >= LARGEST_INFO ||
        !can_read(info->context, sizeof(word), trusted) || *info->context != (word)info->node ||
        !can_read(info->node, 3 * sizeof(word), trusted))
        return false;
    size_t words = info->node[2] < LONGEST ? NEW_STRING : OLD_STRING;
    node_text defined;
    if (!read_string(info->node + 1, words, trusted, &names->name) ||
        !read_string(info->node + 1 + words, words, trusted, &names->op_type) ||
        !read_string(info->definition, words, trusted, &defined))
        return false;
    /* Only its index tells one unnamed node from another. */
    names->hash = hash_text(hash_text(names->name.length ? 0 : mix(1, info->node[0]), names->name), names->op_type);
    return defined.length && defined.length == names->op_type.length &&
           !memcmp(defined.start, names->op_type.start, defined.length);
}
