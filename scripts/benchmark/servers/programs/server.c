/* server LIBONNXRUNTIME LIBKERNEL WORKERS ENDING
 *
 * Serves the file `rounds`. Each request runs model.onnx and plays caller.steps. server.py is the same in Python.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "player.h"

enum { MAX_THREADS = 4096 };
/* A worker's order is one of these, or a number of requests to serve. */
enum { END = 0, STALL = -1 };

typedef struct {
    pthread_t thread;
    sem_t ordered; /* Hands `order` over. The worker is done with it before it posts `done`. */
    int order;
} worker;

/* Number 0 stands for the main thread. Those from `oldest` up to `started` are alive. */
static worker workers[MAX_THREADS];
static int oldest = 1, started = 1, stalled[2];
static const char *last_workers;
static sem_t done;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore)) continue;
}

static void finish(OrtValue **in_flight) {
    if (*in_flight) api->ReleaseValue(*in_flight);
    *in_flight = NULL;
}

/* Finishes the request in flight, and leaves the last of the new ones in its place. */
static void serve(int requests, OrtValue **in_flight) {
    while (requests--) {
        finish(in_flight);
        *in_flight = infer(session, PLAY);
        player_play_request();
    }
}

static void *work(void *argument) {
    worker *self = argument;
    OrtValue *in_flight = NULL;
    for (wait_for(&self->ordered); self->order > 0; wait_for(&self->ordered)) {
        serve(self->order, &in_flight);
        sem_post(&done);
    }
    if (self->order == STALL && !strcmp(last_workers, "after-run")) {
        OrtValue *volatile held = in_flight; /* Or the compiler may forget it, since stall never returns. */
        (void)held;
        stall(stalled[1]);
    }
    finish(&in_flight);
    if (self->order == STALL) infer(session, stalled[1]);
    return NULL;
}

/* Gives a worker an order, and starts it if it is new. */
static void give(int number, int order) {
    if (number >= MAX_THREADS) die("too many threads");
    worker *w = &workers[number];
    if (number == started) {
        started++;
        sem_init(&w->ordered, 0, 0);
        if (pthread_create(&w->thread, NULL, work, w)) die("cannot start a thread");
    }
    w->order = order;
    sem_post(&w->ordered);
}

static void dismiss(int number, int order) {
    char byte;
    give(number, order);
    if (order == END) pthread_join(workers[number].thread, NULL);
    else if (read(stalled[0], &byte, 1) != 1) die("cannot read from the pipe");
}

static void serve_rounds(void) {
    FILE *file = fopen("rounds", "r");
    if (!file) die("cannot open the rounds");
    OrtValue *in_flight = NULL;
    for (int first, threads, each; fscanf(file, "%d %d %d", &first, &threads, &each) == 3;) {
        while (oldest < first) dismiss(oldest++, END);
        for (int i = oldest; i < first + threads; i++) give(i, each);
        if (first == 0) serve(each, &in_flight);
        for (int i = oldest; i < first + threads; i++) wait_for(&done);
    }
    fclose(file);
    finish(&in_flight);
    while (oldest < started) dismiss(oldest++, strcmp(last_workers, "ended") ? STALL : END);
}

static void open_session(const char *runtime, const char *kernel) {
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    void *library = dlopen(runtime, RTLD_NOW);
    const OrtApiBase *(*get_base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!get_base) die(dlerror());
    if (!(api = get_base()->GetApi(14))) die("the servers need ONNX Runtime 1.14 or later");
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "server", &env));
    session = load("model.onnx", kernel);
}

static void close_server(bool faulty_too) {
    player_close(faulty_too);
    api->ReleaseSession(session);
    api->ReleaseEnv(env);
}

static void close_at_exit(void) { close_server(true); }

int main(int argc, char **argv) {
    if (argc != 5) die("usage: server LIBONNXRUNTIME LIBKERNEL WORKERS ENDING");
    last_workers = argv[3];
    const char *ending = argv[4];
    if (pipe(stalled)) die("cannot make a pipe");
    sem_init(&done, 0, 0);
    open_session(argv[1], argv[2]);
    player_open("caller.steps");
    serve_rounds();
    printf("served %d\n", getpid());
    fflush(stdout);

    if (!strcmp(ending, "_exit")) _exit(0);
    while (!strncmp(ending, "SIG", 3)) pause();
    if (!strcmp(ending, "exit-handler")) atexit(close_at_exit);
    else close_server(!strcmp(ending, "clean-up"));
    return 0;
}
