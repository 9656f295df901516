/* Notices when Python collects garbage, and when it begins to shut down.
 *
 * As it shuts down it frees its objects, which the program has then not given back. With them go the only pointers to
 * the handles that it holds through cffi or ctypes. So the watcher looks just before. */
#pragma once

/* Needs no GIL. */
void python_expect_shutdown(void);
