/* The JavaScript lines that make an API call. Wraps the functions of each Node addon that uses ORT, and asks
 * callers.js for the place whenever one is entered. */
#pragma once

void node_start(void);
