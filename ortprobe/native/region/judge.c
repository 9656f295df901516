#include "region/judge.h"

#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ledger/storage.h"

enum { MOST_WORDS = 64 };

/* The file has the environment and then the arguments. A NUL ends each word, and an empty word each list. */
static pid_t spawn(int channel) {
    char path[PATH_MAX + 8], *words[MOST_WORDS] = {0}, **arguments = NULL;
    snprintf(path, sizeof path, "%s/judge", storage_folder());
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    for (size_t i = 0, room = 0; i < MOST_WORDS - 1 && getdelim(&words[i], &room, 0, file) > 0; i++, room = 0) {
        if (words[i][0]) continue;
        free(words[i]);
        words[i] = NULL;
        if (arguments) break;
        arguments = &words[i + 1];
    }
    fclose(file);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, channel, STDOUT_FILENO);
    pid_t child = 0;
    if (arguments && posix_spawn(&child, arguments[0], &actions, NULL, arguments, words)) child = 0;
    posix_spawn_file_actions_destroy(&actions);
    for (size_t i = 0; i < MOST_WORDS; i++) free(words[i]);
    return child;
}

static char *exchange(int channel, const char *question, size_t length) {
    for (ssize_t sent; length; question += sent, length -= (size_t)sent) {
        /* A socket, because writing to a pipe whose reader has died would kill the program. */
        sent = TEMP_FAILURE_RETRY(send(channel, question, length, MSG_NOSIGNAL));
        if (sent < 0) return NULL;
    }
    shutdown(channel, SHUT_WR);
    char *answer = NULL, part[4096];
    FILE *text = open_memstream(&answer, &length);
    if (!text) return NULL;
    for (ssize_t got; (got = TEMP_FAILURE_RETRY(read(channel, part, sizeof part))) > 0;)
        fwrite(part, 1, (size_t)got, text);
    fclose(text);
    return answer;
}

char *judge_ask(const char *question, size_t length) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return NULL;
    pid_t child = spawn(ends[1]);
    close(ends[1]);
    char *answer = child ? exchange(ends[0], question, length) : NULL;
    close(ends[0]);
    if (child) TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return answer;
}
