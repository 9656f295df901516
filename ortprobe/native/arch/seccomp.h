/* A seccomp filter may answer an unusual system call by killing the process, and cannot be asked which ones it allows.
 * systemd's `@system-service` does so for mincore. */
#pragma once

#include <sys/prctl.h>
#include <sys/syscall.h>

#include "arch/arch.h"

INLINE bool has_seccomp_filter(void) { return arch_system_call(SYS_prctl, PR_GET_SECCOMP, 0, 0, 0) > 0; }
