/* Notices when a static is being initialised, so that ORT's one-time tables are not charged to the first
 * handle that happened to need them. */
#pragma once

void statics_start(void);
