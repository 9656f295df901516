#include "go_stack.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "arch/arch.h"
#include "linker/elf_image.h"

enum { PAGE_BITS = 12 };

/* Pages that frames have been read from. Go never unmaps a stack. One word each, so threads share it without a lock. */
static word readable_pages[1024];

bool go_calls_c_at(const module *m, word pc) {
    const u8 *code = (const u8 *)pc;
    /* runtime.asmcgocall enters C by `call *%rax`, or from Go 1.22 by a direct call of a function that jumps there. */
    bool follows_call = (code[-2] == 0xff && code[-1] == 0xd0) || code[-5] == 0xe8;
    /* Every cgo build exports this name, stripped or not. */
    return follows_call && image_defines(m, "_cgo_topofstack");
}

/* A callback into Go can move the goroutine's stack, and then rbp leads anywhere. */
static bool is_readable(const word *address) {
    word page = (word)address >> PAGE_BITS, *known = &readable_pages[page % LENGTH(readable_pages)];
    if (!page || (word)address % sizeof(word)) return false;
    if (LIKELY(LOAD(*known) == page)) return true;
    int saved = errno;
    /* The kernel reads the set before it refuses the invalid action. */
    bool readable = syscall(SYS_rt_sigprocmask, -1, address, NULL, sizeof(word)) != 0 && errno == EINVAL;
    errno = saved;
    if (readable) STORE(*known, page);
    return readable;
}

__attribute__((no_sanitize("address", "thread"))) int go_unwind(word frame_pointer, word *pcs, word *places, int depth,
                                                                int room) {
    const module *go = module_at(pcs[depth - 1]);
    for (const word *frame = (const word *)frame_pointer; depth < room; frame = (const word *)frame[0]) {
        if (!is_readable(frame) || !is_readable(frame + 1) || module_at(frame[1]) != go) break;
        places[depth] = ELSEWHERE;
        pcs[depth++] = frame[1];
        if (frame[0] <= (word)frame) break;
    }
    return depth;
}
