/* Table members newer than the headers that ort_api.h was generated from, in slot order.
 *
 * scripts/generate_cdefs.py appends them to the struct of the same name. A `void*` member holds the place of
 * a function whose signature is not known. Remove a member once the headers declare it.
 */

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
    void* unknown_426;
    void* unknown_427;
    /* API 32 */
    void* unknown_428;
};

struct OrtEpApi {
    /* API 29 */
    OrtStatus* (*SessionOptionsGetWeightlessSourceModelBuffer)(const OrtSessionOptions* session_options,
                                                               _Outptr_ const void** source_model_data,
                                                               _Out_ size_t* source_model_data_length);
};
