/* Xid and ECC errors, as events and as counters. */
#include "driver.h"

#include <stdlib.h>

#define SUPPORTED_EVENTS (nvmlEventTypeXidCriticalError | nvmlEventTypeDoubleBitEccError)
#define POLL (SECOND / 100)

struct nvmlEventSet_st {
    unsigned long long types[MAX_GPUS];
    int next_fault[MAX_GPUS];
};

GETTER(nvmlDeviceGetSupportedEventTypes, GPU_ONLY, unsigned long long, SUPPORTED_EVENTS)

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    GATE(NO_GPU);
    REQUIRE(set);
    *set = calloc(1, sizeof **set);
    return *set ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(set);
    if (types & ~SUPPORTED_EVENTS)
        return NVML_ERROR_NOT_SUPPORTED;
    int gpu = device->unit.gpu;
    if (!set->types[gpu])
        set->next_fault[gpu] = node->fault_count;
    set->types[gpu] |= types;
    return NVML_SUCCESS;
}

static bool strikes(const struct fault *fault, int gpu)
{
    return fault_holds(fault, gpu, fault->start);
}

static bool next_event(nvmlEventSet_t set, int gpu, nvmlEventData_t *event)
{
    while (set->types[gpu] && set->next_fault[gpu] < node->fault_count) {
        const struct fault *fault = &node->faults[set->next_fault[gpu]++];
        unsigned long long type = fault->kind == XID   ? nvmlEventTypeXidCriticalError
                                  : fault->kind == ECC ? nvmlEventTypeDoubleBitEccError
                                                       : 0;
        if ((type & set->types[gpu]) && strikes(fault, gpu)) {
            *event = (nvmlEventData_t){
                .device = handle_of((struct unit){gpu, WHOLE}), .eventType = type,
                .eventData = fault->kind == XID ? fault->value : 0,
                .gpuInstanceId = UINT_MAX, .computeInstanceId = UINT_MAX};
            return true;
        }
    }
    return false;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms)
{
    GATE(NO_GPU);
    REQUIRE(set && event);
    for (usec deadline = now() + timeout_ms * (usec)1000;; sleep_for(POLL)) {
        for (int gpu = 0; gpu < node->gpu_count; gpu++)
            if (next_event(set, gpu, event))
                return NVML_SUCCESS;
        if (now() >= deadline)
            return NVML_ERROR_TIMEOUT;
    }
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(count && type < NVML_MEMORY_ERROR_TYPE_COUNT && counter < NVML_ECC_COUNTER_TYPE_COUNT);
    enum fault_kind kind = type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? ECC_CORRECTED : ECC;
    *count = 0;
    for (int i = 0; i < node->fault_count; i++)
        if (node->faults[i].kind == kind && strikes(&node->faults[i], device->unit.gpu))
            *count += node->faults[i].value;
    return NVML_SUCCESS;
}
