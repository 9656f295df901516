/* Hooks the methods of an onnxruntime package that was imported before the tracer came. */
#pragma once

/* Does nothing in a process without that package. It takes the GIL. */
void python_hook_existing_methods(void);
