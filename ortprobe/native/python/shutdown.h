/* As Python shuts down it frees its objects, and with them the only pointers to the handles that a program holds through
 * cffi or ctypes. So a copy of the memory is kept from just before, for the scan. */
#pragma once

/* Needs no GIL. */
void python_expect_shutdown(void);
