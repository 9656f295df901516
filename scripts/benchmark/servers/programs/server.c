/* server LIBONNXRUNTIME LIBKERNEL THREADS ROUNDS ROUND STALL ENDING
 *
 * Each request runs model.onnx and plays caller.steps. server.py is the same in Python.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "player.h"

enum { MAX_THREADS = 4 };

/* Not static, so that they stay in memory at any optimization. */
OrtEnv *env;
OrtSession *session;

static int rounds, round_length, stalled[2];
static bool cleans_up, stalls_in_run;
static pthread_barrier_t end_of_round;

static OrtValue *infer(int instruction) {
    OrtValue *input = create_tensor(TENSOR_LENGTH * sizeof(float)), *output = NULL;
    float *x;
    check(api->GetTensorMutableData(input, (void **)&x));
    x[0] = (float)instruction;
    const OrtValue *inputs[] = {input};
    check(api->Run(session, NULL, (const char *[]){"x"}, inputs, 1, (const char *[]){"y"}, 1, &output));
    api->ReleaseValue(input);
    return output;
}

static OrtValue *extra_output(void) { return infer(DO_NOTHING); }

static void serve(void) {
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < round_length; i++) {
            OrtValue *output = infer(PLAY);
            player_play_request();
            api->ReleaseValue(output);
        }
        pthread_barrier_wait(&end_of_round);
    }
}

static void *work(void *unused) {
    serve();
    if (cleans_up) return unused;
    OrtValue *volatile in_flight = infer(stalls_in_run ? stalled[1] : DO_NOTHING);
    (void)in_flight;
    stall(stalled[1]);
}

static void open_session(const char *runtime, const char *kernel) {
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    void *library = dlopen(runtime, RTLD_NOW);
    const OrtApiBase *(*get_base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!get_base) die(dlerror());
    if (!(api = get_base()->GetApi(14))) die("the servers need ONNX Runtime 1.14 or later");
    OrtSessionOptions *options;
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "server", &env));
    check(api->CreateSessionOptions(&options));
    check(api->SetIntraOpNumThreads(options, 1));
    check(api->RegisterCustomOpsLibrary_V2(options, kernel));
    check(api->CreateSession(env, "model.onnx", options, &session));
    api->ReleaseSessionOptions(options);
}

int main(int argc, char **argv) {
    if (argc != 8) die("usage: server LIBONNXRUNTIME LIBKERNEL THREADS ROUNDS ROUND STALL ENDING");
    int threads = atoi(argv[3]);
    if (threads < 1 || threads > MAX_THREADS) die("THREADS must be 1 to 4");
    const char *ending = argv[7];
    rounds = atoi(argv[4]);
    round_length = atoi(argv[5]);
    stalls_in_run = !strcmp(argv[6], "in-run");
    cleans_up = !strcmp(ending, "clean-up");
    if (pipe(stalled)) die("cannot make a pipe");
    open_session(argv[1], argv[2]);
    player_open("caller.steps", extra_output);

    pthread_t workers[MAX_THREADS];
    pthread_barrier_init(&end_of_round, NULL, threads);
    for (int i = 1; i < threads; i++)
        if (pthread_create(&workers[i], NULL, work, NULL)) die("cannot start a thread");
    serve();
    for (int i = 1; i < threads; i++) {
        char byte;
        if (cleans_up) pthread_join(workers[i], NULL);
        else if (read(stalled[0], &byte, 1) != 1) die("cannot read from the pipe");
    }
    printf("served %d\n", getpid());
    fflush(stdout);

    if (!strcmp(ending, "_exit")) _exit(0);
    while (!strncmp(ending, "SIG", 3)) pause();
    if (cleans_up) {
        player_close();
        api->ReleaseSession(session);
        api->ReleaseEnv(env);
    }
    return 0;
}
