#include "linker/direct_calls.h"

#if defined(__x86_64__)
#include <string.h>
#include <unistd.h>

#include "linker/elf_image.h"

/* A call is this byte and a distance of 32 bits. A wrapper only sets up its arguments before it. */
enum { CALL = 0xe8, CALL_SIZE = 5, LONGEST_SETUP = 128 };

/* The stubs may be too far away for such a distance. So calls go to a jump in the unused end of the last page of code. */
typedef struct {
    u8 jump[8];
    word target;
} far_jump;

static word called_at(const u8 *at) {
    int32_t distance;
    memcpy(&distance, at + 1, sizeof distance);
    return (word)at + CALL_SIZE + (word)distance;
}

static const u8 *first_call(const module *m, const u8 *function) {
    for (const u8 *at = function; at < function + LONGEST_SETUP; at++)
        if (*at == CALL && called_at(at) >= m->code_start && called_at(at) < m->code_end) return at;
    return NULL;
}

bool direct_calls_hook(const module *m, word wrapper, frame_handler handler, word data) {
    word page = (word)getpagesize();
    far_jump *near = (far_jump *)((m->code_end + page - 1) & -page) - 1;
    if ((word)near < m->code_end) return false;
    if (is_stub(near->target)) return true;
    const u8 *own = first_call(m, (const u8 *)wrapper);
    binding *b = own ? stub_new(FRAMED(handler), called_at(own), data, wrapper) : NULL;
    /* jmp *2(%rip) */
    if (!b || !image_write_code(near, &(far_jump){{0xff, 0x25, 2}, stub_address(b)}, sizeof *near)) return false;
    bool found = false;
    u8 *end = (u8 *)m->code_end - CALL_SIZE;
    for (u8 *at = (u8 *)m->code_start; (at = memchr(at, CALL, (size_t)(end - at))); at++) {
        if (at == own || called_at(at) != b->original) continue;
        int32_t distance = (int32_t)((word)near - (word)at - CALL_SIZE);
        if (!image_write_code(at + 1, &distance, sizeof distance)) return false;
        found = true;
    }
    return found;
}
#else
bool direct_calls_hook(UNUSED const module *m, UNUSED word wrapper, UNUSED frame_handler handler, UNUSED word data) {
    return false;
}
#endif
