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
/* The server sets these. The kernel's copy has no step that needs them. */
extern OrtEnv *env;
extern OrtSession *session;

void die(const char *message) __attribute__((noreturn));
void check(OrtStatus *status);
/* `kernel` is the path of a custom-op library, or NULL. */
OrtSession *load(const char *path, const char *kernel);
OrtValue *infer(OrtSession *model, int instruction);

/* Writes a byte to `descriptor`, and waits for the process to end. */
void stall(int descriptor) __attribute__((noreturn));

void player_open(const char *path);
void player_play_request(void);
/* Releases the calling thread's own items. The end of a thread does that too. */
void player_close_thread(void);
/* Releases all that was not dropped, or only the innocent parts'. Other threads that played must have ended. */
void player_close(bool faulty_too);
