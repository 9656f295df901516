cmake_minimum_required(VERSION 3.18)
project(ortprobe LANGUAGES C ASM)

option(ORTPROBE_WERROR "Treat compiler warnings as errors" OFF)

include(CheckSymbolExists)
check_symbol_exists(__GLIBC__ features.h HAVE_GLIBC)
set(SOURCE ${CMAKE_CURRENT_SOURCE_DIR}/ortprobe/native)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT HAVE_GLIBC OR NOT EXISTS ${SOURCE}/arch/${CMAKE_SYSTEM_PROCESSOR})
  message(FATAL_ERROR "ortprobe needs Linux with glibc, on x86-64 or aarch64.")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
file(GLOB CONTRACT CONFIGURE_DEPENDS cdefs/*.* ortprobe/contract/*.py)
add_custom_command(
  OUTPUT rule_numbers.h rule_tables.c
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/scripts/generate_rules.py ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS scripts/generate_rules.py ${CONTRACT})
add_custom_command(
  OUTPUT dotnet_assembly.c
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/scripts/generate_assembly.py dotnet_assembly.c
  DEPENDS scripts/generate_assembly.py)

file(GLOB SOURCES CONFIGURE_DEPENDS ${SOURCE}/*.c ${SOURCE}/*/*.c ${SOURCE}/arch/${CMAKE_SYSTEM_PROCESSOR}/*.[cS])
add_library(ortprobe SHARED ${SOURCES} rule_numbers.h rule_tables.c dotnet_assembly.c)
set_target_properties(ortprobe PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(ortprobe PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(ortprobe PRIVATE _GNU_SOURCE)
# The script for Node is part of the tracer.
set_source_files_properties(${SOURCE}/node/addon.c PROPERTIES OBJECT_DEPENDS ${SOURCE}/node/callers.js
                            COMPILE_DEFINITIONS NODE_SCRIPT="${SOURCE}/node/callers.js")
# -fexceptions: C++ exceptions pass through the hooks, which must tidy up as they do.
# -foptimize-sibling-calls: the heap hooks rely on tail calls, to have the program as their caller.
# -O3, -fno-tree-vectorize, -falign-functions: together about 7% off the cost of a traced tensor.
# -iquote: the tracer's file names must not hide the system's headers.
target_compile_options(ortprobe PRIVATE -O3 -Wall -Wextra -fexceptions -fno-strict-aliasing -foptimize-sibling-calls
                                        -fno-tree-vectorize -falign-functions=64
                                        "SHELL:-iquote \"${SOURCE}\""
                                        $<$<BOOL:${ORTPROBE_WERROR}>:-Werror>)
# nodelete: patched tables point into the tracer for as long as the process lives.
# now: a hook must never call the loader to bind one of its own imports.
target_link_options(ortprobe PRIVATE -Wl,-z,nodelete,-z,now,-z,defs)
target_link_libraries(ortprobe PRIVATE ${CMAKE_DL_LIBS} pthread)

include(CheckIPOSupported)
check_ipo_supported(RESULT CAN_OPTIMISE_AT_LINK LANGUAGES C)
set_target_properties(ortprobe PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${CAN_OPTIMISE_AT_LINK})

add_library(ortprobe_plugin SHARED ${SOURCE}/plugin/library/plugin.c)
target_compile_options(ortprobe_plugin PRIVATE -Wall -Wextra $<$<BOOL:${ORTPROBE_WERROR}>:-Werror>)
add_library(ortprobe_operators SHARED ortprobe/commands/sweep/callbacks/operators.c)
target_include_directories(ortprobe_operators PRIVATE cdefs)
target_compile_options(ortprobe_operators PRIVATE -Wall -Wextra $<$<BOOL:${ORTPROBE_WERROR}>:-Werror>)

install(TARGETS ortprobe ortprobe_plugin ortprobe_operators LIBRARY DESTINATION ortprobe/ledger)
install(DIRECTORY cdefs DESTINATION ortprobe PATTERN __pycache__ EXCLUDE PATTERN *.pyi EXCLUDE)
# A stub-only package of its own: in an editable install, type checkers would not look inside this ortprobe/.
install(FILES cdefs/_ortprobe_api.pyi DESTINATION _ortprobe_api-stubs RENAME __init__.pyi)
