/* Keeps a copy of a library's variables when it is unloaded.
 *
 * A plug-in's singletons and caches are not lost merely because ORT unloads it at the end. In the copy, a scan for
 * pointers still finds them. Each unload replaces the copy, so a library that leaves memory behind every time shows. */
#pragma once

void unload_start(void);
