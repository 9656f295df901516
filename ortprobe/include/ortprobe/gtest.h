// Fails each googletest test that leaks or misuses an ONNX Runtime handle.
//
// Include this in any file of the suite, and run the suite under `ortprobe watch`. There is nothing to link.
// A test's region runs from before its fixture is constructed until that has been destroyed.
#ifndef ORTPROBE_GTEST_H
#define ORTPROBE_GTEST_H

#include <gtest/gtest.h>

#include <fstream>
#include <string>

#include "ortprobe.h"

#if defined(__linux__) && GTEST_HAS_DEATH_TEST
#include <pthread.h>
#endif

namespace ortprobe {
namespace detail {

// The child of a death test is meant to die with its handles open, so it is not recorded.
#if defined(__linux__) && GTEST_HAS_DEATH_TEST
// googletest clears this message just before it forks for a death test, which tells that fork from any other.
inline void mark_ordinary_forks() { ::testing::internal::DeathTest::set_last_death_test_message(" "); }

inline void ignore_forked_death_test() {
    if (!*::testing::internal::DeathTest::LastMessage()) ortprobe_tracer_()->ignore_process();
}

inline void follow_death_tests() {
    static const int once = pthread_atfork(nullptr, mark_ordinary_forks, ignore_forked_death_test);
    (void)once;
    mark_ordinary_forks();
}

// In the "threadsafe" style the child runs the program anew. This comes before its globals can call ORT.
__attribute__((constructor(101))) static void ignore_executed_death_test() {
    const ortprobe_functions_ *tracer = ortprobe_tracer_();
    if (!tracer) return;
    std::ifstream command("/proc/self/cmdline");
    for (std::string word; std::getline(command, word, '\0');)
        if (word.rfind("--gtest_internal_run_death_test=", 0) == 0) tracer->ignore_process();
}
#else
inline void follow_death_tests() {}
#endif

class Listener : public ::testing::EmptyTestEventListener {
    void OnTestStart(const ::testing::TestInfo &) override {
        region_ = ortprobe_begin();
        if (region_) follow_death_tests();
    }

    void OnTestEnd(const ::testing::TestInfo &test) override {
        char *message = nullptr;
        const ortprobe_outcome outcome = ortprobe_end(region_, &message);
        region_ = nullptr;
        // A test that has failed may have returned early, and what it leaks then would only distract.
        if (outcome != ORTPROBE_CLEAN && message && !test.result()->Failed())
            ADD_FAILURE_AT(test.file(), test.line()) << message;
        free(message);
    }

    ortprobe_region *region_ = nullptr;
};

inline bool install() {
    static const bool once = (::testing::UnitTest::GetInstance()->listeners().Append(new Listener), true);
    return once;
}

static const bool installed = install();

} // namespace detail
} // namespace ortprobe

#endif
