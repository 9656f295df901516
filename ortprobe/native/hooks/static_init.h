/* Notices when a thread is initialising a static: a local `static` of C++, or a pthread_once.
 *
 * An API call that it makes meanwhile gets TRAIT_ONCE. So does the memory of ORT's own statics, which would otherwise
 * be charged to the first handle that happened to need them. */
#pragma once

void statics_start(void);
