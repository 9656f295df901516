/* Table members newer than the headers that ort_api.h was generated from, in slot order.
 *
 * scripts/generate_cdefs.py appends them to the struct of the same name. A `void*` member holds the place of
 * a function whose signature is not known. Remove a member or a type once the headers declare it.
 *
 * No header of API 30 or later was to be had. For those members, and for all of OrtCompileApi's, the names are from
 * ONNX Runtime's design notes and tests and from programs that call them. The slots and the arguments were read in
 * the machine code of 1.32.0, and tests/contract/test_later_slots.py calls each. Not confirmed: the names of
 * parameters, and which pointers are const.
 */

typedef struct OrtEpContextConfig OrtEpContextConfig;
/* A table of 16 functions in 1.31 and 1.32. Their signatures are not confirmed, so it is not described. */
typedef struct OrtModelPackageApi OrtModelPackageApi;

typedef enum OrtWeightlessSupport {
    OrtWeightlessSupport_NONE = 0,
    OrtWeightlessSupport_EXTERNAL_ONLY = 1,
    OrtWeightlessSupport_ALL = 2,
} OrtWeightlessSupport;

/* From the design notes alone: providers call these, and ONNX Runtime only stores them. */
typedef OrtStatus* (*OrtReadNamedBufferFunc)(void* state, const char* name, OrtAllocator* allocator, void** buffer,
                                             size_t* data_size);
typedef OrtStatus* (*OrtWriteNamedBufferFunc)(void* state, const char* name, const void* buffer,
                                              size_t buffer_num_bytes);

struct OrtApi {
    /* API 27 */
    OrtStatus* (*GetMemPatternEnabled)(const OrtSessionOptions* options, _Out_ int* out);
    OrtStatus* (*GetSessionExecutionMode)(const OrtSessionOptions* options, _Out_ ExecutionMode* out);
    OrtStatus* (*SessionReleaseCapturedGraph)(OrtSession* session, int graph_annotation_id);
    /* API 28. The first returns a function pointer, to be cast by the caller. */
    void* (*GetExperimentalFunction)(const char* name);
    OrtStatus* (*KernelContext_GetSyncStream)(const OrtKernelContext* context, _Outptr_ OrtSyncStream** out);
    /* API 29 */
    OrtStatus* (*SessionOptionsSetWeightlessSourceModelBuffer)(
        OrtSessionOptions* options, _In_reads_(source_model_data_length) const void* source_model_data,
        size_t source_model_data_length);
    /* API 30 */
    OrtStatus* (*KernelContext_GetPreallocatedOutput)(const OrtKernelContext* context, size_t output_index,
                                                      _Outptr_ OrtValue** output);
    /* API 31 */
    OrtStatus* (*SessionOptionsSetEpContextDataReadFunc)(OrtSessionOptions* options,
                                                         _In_opt_ OrtReadNamedBufferFunc read_func,
                                                         _In_opt_ void* state);
    const OrtModelPackageApi* (*GetModelPackageApi)(void);
    /* API 32 */
    OrtStatus* (*EpDevice_GetMemoryCapacity)(const OrtEpDevice* ep_device, OrtDeviceMemoryType memory_type,
                                             _Out_opt_ uint64_t* total_bytes, _Out_opt_ uint64_t* available_bytes);
};

struct OrtCompileApi {
    /* API 29 */
    OrtStatus* (*ModelCompilationOptions_SetWeightlessEnabled)(OrtModelCompilationOptions* model_compile_options,
                                                               bool enabled);
    /* API 31 */
    OrtStatus* (*ModelCompilationOptions_SetEpContextDataWriteFunc)(OrtModelCompilationOptions* model_compile_options,
                                                                    _In_opt_ OrtWriteNamedBufferFunc write_func,
                                                                    _In_opt_ void* state);
    OrtStatus* (*ModelCompilationOptions_SetOutputModelExternalInitializersBuffer)(
        OrtModelCompilationOptions* model_compile_options, const char* logical_file_name,
        size_t initializer_size_threshold, OrtAllocator* allocator, _Outptr_ void** output_buffer,
        _Out_ size_t* output_buffer_size);
    OrtStatus* (*ModelCompilationOptions_SetOutputModelExternalInitializersAlignment)(
        OrtModelCompilationOptions* model_compile_options, size_t alignment, size_t minimum_size);
    /* API 32 */
    OrtStatus* (*ModelCompilationOptions_SetWeightlessMode)(OrtModelCompilationOptions* model_compile_options,
                                                            OrtWeightlessSupport weightless_mode);
};

struct OrtEpApi {
    /* API 29 */
    OrtStatus* (*SessionOptionsGetWeightlessSourceModelBuffer)(const OrtSessionOptions* session_options,
                                                               _Outptr_ const void** source_model_data,
                                                               _Out_ size_t* source_model_data_length);
    /* API 31 */
    OrtStatus* (*SessionOptionsGetEpContextConfig)(const OrtSessionOptions* session_options,
                                                   _Outptr_ OrtEpContextConfig** config);
    void (*ReleaseEpContextConfig)(_Frees_ptr_opt_ OrtEpContextConfig* input);
    OrtStatus* (*EpContextConfigGetEpContextDataReadFunc)(const OrtEpContextConfig* config,
                                                          _Out_ OrtReadNamedBufferFunc* read_func, _Out_ void** state);
    OrtStatus* (*EpContextConfigGetEpContextDataWriteFunc)(const OrtEpContextConfig* config,
                                                           _Out_ OrtWriteNamedBufferFunc* write_func,
                                                           _Out_ void** state);
};
