/* Plays a file of steps, one request at a time. behaviour.py has the verbs.
 *
 * The server and the kernel's library each link a copy. Whatever a step does not drop stays reachable from a global or
 * thread-local variable until player_close.
 */
#pragma once
#include "ort_api.h"

enum { TENSOR_LENGTH = 256 };
/* The first element of the model's input instructs the kernel. A positive number is a descriptor to stall on. */
enum { PLAY = 0, DO_NOTHING = -1 };

extern const OrtApi *api;

void die(const char *message) __attribute__((noreturn));
void check(OrtStatus *status);
OrtValue *create_tensor(size_t bytes);

/* Writes a byte to `descriptor`, and waits for the process to end. */
void stall(int descriptor) __attribute__((noreturn));

/* `infer` returns a new output of the model. It may be NULL if no step needs one. */
void player_open(const char *path, OrtValue *(*infer)(void));
void player_play_request(void);
/* Releases all that was not dropped. Other threads that played must have ended. */
void player_close(void);
