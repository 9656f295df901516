/* Stubs: a fixed pool of tiny functions, each of which passes its calls to a handler along with the
 * function that it stands in for. No code is generated at run time. */
#pragma once

#include "arch/arch.h"

typedef struct {
    void (*handler)(void);
    word original;
    word data;
    word anchor; /* 0 while the stub is free */
} binding;

typedef word (*frame_handler)(frame *f, const binding *b);

/* A handler and the way into it: FRAMED for a frame_handler, DIRECT for one that takes three integer
 * arguments and then the binding. */
typedef struct {
    bool direct;
    void (*handler)(void);
} route;

#define FRAMED(handler) ((route){false, (void (*)(void))(frame_handler){handler}})
#define DIRECT(handler) ((route){true, (void (*)(void))(handler)})

/* A stub that lasts until the library containing `anchor` is unloaded. NULL when the pool is used up. */
binding *stub_new(route how, word original, word data, word anchor);
/* The same, but equal requests get the same stub, so function pointers that were equal stay equal. */
binding *stub_shared(route how, word original, word data);
void stubs_forget(word start, word end);
/* In a forked child. */
void stubs_restart(void);

extern binding bindings[STUB_COUNT];

INLINE word stub_address(const binding *b) { return (word)arch_stubs + (word)(b - bindings) * STUB_SIZE; }
INLINE bool is_stub(word address) { return address - (word)arch_stubs < STUB_COUNT * STUB_SIZE; }
INLINE word unstubbed(word address) {
    return is_stub(address) ? bindings[(address - (word)arch_stubs) / STUB_SIZE].original : address;
}

/* For functions of up to six integer arguments. */
INLINE word call_original(frame *f, const binding *b) {
    word *r = f->registers;
    return ((word(*)(word, word, word, word, word, word))b->original)(r[0], r[1], r[2], r[3], r[4], r[5]);
}

/* Leaves no trace of the stub on the stack. */
INLINE word pass_through(frame *f, const binding *b) { return f->jump = b->original; }
