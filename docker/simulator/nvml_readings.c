/* What a device is doing: utilisation, memory, power, clocks and traffic. */
#include "driver.h"

#include <math.h>

/* A ring of samples, each the mean over one period, rounded down. One slot is being written. */
struct ring {
    enum rate rate;
    unsigned slots, per_second;
    double scale;
};
static const struct ring UTIL_RING = {UTIL, 72, 5, 1};
static const struct ring MEMORY_RING = {MEMORY_UTIL, 72, 5, 1};
static const struct ring POWER_RING = {POWER, 120, 50, 1000};

#define PCIE_WINDOW (SECOND / 50)

/* Only the newest headers name these clock reasons. */
enum { REASON_BOARD_LIMIT = 0x200, REASON_RELIABILITY = 0x400 };

static struct moment present(nvmlDevice_t device)
{
    return timeline_at(&device->timeline, device->timeline.time);
}

static int64_t newest_slot(nvmlDevice_t device, const struct ring *ring)
{
    return device->timeline.time * ring->per_second / SECOND;
}

static usec slot_end(const struct ring *ring, int64_t slot)
{
    return slot * SECOND / ring->per_second;
}

static unsigned slot_value(nvmlDevice_t device, const struct ring *ring, int64_t slot)
{
    usec from = slot_end(ring, slot - 1), to = slot_end(ring, slot);
    return ring->scale * timeline_mean(&device->timeline, ring->rate, from, to) + 1e-6;
}

static unsigned newest_value(nvmlDevice_t device, const struct ring *ring)
{
    return slot_value(device, ring, newest_slot(device, ring));
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization)
{
    ENTER(device, GPU_WITHOUT_MIG);
    REQUIRE(utilization);
    utilization->gpu = newest_value(device, &UTIL_RING);
    utilization->memory = newest_value(device, &MEMORY_RING);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type,
                                  unsigned long long last_seen, nvmlValueType_t *value_type,
                                  unsigned *count, nvmlSample_t *samples)
{
    ENTER(device, type == NVML_TOTAL_POWER_SAMPLES ? GPU_ONLY : GPU_WITHOUT_MIG);
    REQUIRE(value_type && count);
    const struct ring *ring = type == NVML_GPU_UTILIZATION_SAMPLES      ? &UTIL_RING
                              : type == NVML_MEMORY_UTILIZATION_SAMPLES ? &MEMORY_RING
                              : type == NVML_TOTAL_POWER_SAMPLES        ? &POWER_RING
                                                                        : NULL;
    if (!ring)
        return NVML_ERROR_NOT_SUPPORTED;
    *value_type = NVML_VALUE_TYPE_UNSIGNED_INT;
    if (!samples) {
        *count = ring->slots;
        return NVML_SUCCESS;
    }
    REQUIRE(*count);
    if (has_fault(device, EMPTY_RING))
        return NVML_ERROR_NOT_FOUND;
    unsigned filled = 0;
    const struct fault *sparse = fault_in_force(node, SPARSE_RING, device->unit.gpu, now());
    int64_t newest = newest_slot(device, ring), stride = sparse ? sparse->value : 1;
    bool skips_idle = has_fault(device, RING_HOLES);
    usec offset = stamp_offset(device);
    for (int64_t slot = newest - ring->slots + 2; slot <= newest && filled < *count; slot++) {
        unsigned long long stamp = slot_end(ring, slot) + offset;
        if (stamp <= last_seen || slot % stride)
            continue;
        unsigned value = slot_value(device, ring, slot);
        if (value || !skips_idle)
            samples[filled++] = (nvmlSample_t){stamp, {.uiVal = value}};
    }
    *count = filled;
    return filled ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t read_memory(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    const struct timeline *timeline = &device->timeline;
    bool whole = device->unit.slice == WHOLE;
    if (whole && node->gpus[device->unit.gpu].mig)
        return NVML_ERROR_NO_PERMISSION;
    double used = 0, capacity = capacity_mib(node, device->unit);
    for (int i = 0; i < timeline->load_count; i++)
        if (load_runs(timeline->loads[i], timeline->time))
            used += load_memory_mib(timeline->loads[i], timeline->time);
    memory->reserved = whole ? device_model(device)->reserved_mib * MIB : 0;
    memory->total = capacity * MIB + memory->reserved;
    memory->used = floor(fmin(used, capacity)) * MIB;
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    ENTER(device, GPU_OR_SLICE);
    REQUIRE(memory);
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return read_memory(device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    ENTER(device, GPU_OR_SLICE);
    REQUIRE(memory);
    nvmlMemory_v2_t exact;
    nvmlReturn_t result = read_memory(device, &exact);
    if (result == NVML_SUCCESS)
        *memory = (nvmlMemory_t){
            .total = exact.total, .free = exact.free, .used = exact.used + exact.reserved};
    return result;
}

static double recent_mean(nvmlDevice_t device, enum rate rate, usec window)
{
    usec time = device->timeline.time;
    return timeline_mean(&device->timeline, rate, time - window, time);
}

static unsigned power_mw(nvmlDevice_t device, bool averaged)
{
    return lround(1000 * (averaged ? recent_mean(device, POWER, SECOND)
                                   : present(device).rates[POWER]));
}

static unsigned long long energy_mj(nvmlDevice_t device)
{
    return 1000 * device->timeline.energy_j;
}

GETTER(nvmlDeviceGetPowerUsage, GPU_ONLY, unsigned,
       power_mw(device, device_model(device)->averages_power))
GETTER(nvmlDeviceGetTotalEnergyConsumption, GPU_ONLY, unsigned long long, energy_mj(device))
GETTER(nvmlDeviceGetEnforcedPowerLimit, GPU_ONLY, unsigned, 1000 * present(device).limit_w)
GETTER(nvmlDeviceGetPowerManagementLimit, GPU_ONLY, unsigned, 1000 * present(device).limit_w)
GETTER(nvmlDeviceGetPowerManagementDefaultLimit, GPU_ONLY, unsigned,
       1000 * device_model(device)->limit_w)
GETTER(nvmlDeviceGetPerformanceState, GPU_ONLY, nvmlPstates_t, NVML_PSTATE_0)

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(celsius && sensor == NVML_TEMPERATURE_GPU);
    *celsius = lround(device->timeline.temperature_c);
    return NVML_SUCCESS;
}

#if DRIVER >= 580
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(reading && reading->sensorType == NVML_TEMPERATURE_GPU);
    if (reading->version != nvmlTemperature_v1)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    reading->temperature = lround(device->timeline.temperature_c);
    return NVML_SUCCESS;
}
#endif

static unsigned long long clock_reasons(nvmlDevice_t device)
{
    struct moment moment = present(device);
    return (moment.has_context ? 0 : nvmlClocksEventReasonGpuIdle) |
           (moment.capped ? nvmlClocksEventReasonSwPowerCap : 0) |
           (moment.board_limited ? REASON_BOARD_LIMIT : 0) |
           (moment.reliability_limited ? REASON_RELIABILITY : 0) |
           (moment.overheated ? nvmlClocksThrottleReasonHwSlowdown |
                                    nvmlClocksEventReasonSwThermalSlowdown |
                                    nvmlClocksThrottleReasonHwThermalSlowdown
                              : 0);
}

GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, GPU_ONLY, unsigned long long,
       clock_reasons(device))
#if DRIVER >= 535
GETTER(nvmlDeviceGetCurrentClocksEventReasons, GPU_ONLY, unsigned long long, clock_reasons(device))
#endif

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(mhz && type < NVML_CLOCK_COUNT);
    const struct model *model = device_model(device);
    struct moment moment = present(device);
    /* Clocks move in steps of 15 MHz. */
    *mhz = type == NVML_CLOCK_MEM ? model->memory_mhz
           : moment.has_context   ? 15 * (unsigned)lround(model->max_mhz * moment.speed / 15)
                                  : model->idle_mhz;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(mhz && type < NVML_CLOCK_COUNT);
    const struct model *model = device_model(device);
    *mhz = type == NVML_CLOCK_MEM ? model->memory_mhz : model->max_mhz;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t counter,
                                         unsigned *kb_s)
{
    sleep_for(PCIE_WINDOW);
    ENTER(device, GPU_ONLY);
    REQUIRE(kb_s && counter < NVML_PCIE_UTIL_COUNT);
    enum rate rate = counter == NVML_PCIE_UTIL_TX_BYTES ? PCIE_TX : PCIE_RX;
    *kb_s = lround(1024 * recent_mean(device, rate, PCIE_WINDOW));
    return NVML_SUCCESS;
}

static nvmlReturn_t small_field(nvmlFieldValue_t *field, unsigned value)
{
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.uiVal = value;
    return NVML_SUCCESS;
}

static nvmlReturn_t large_field(nvmlFieldValue_t *field, unsigned long long value)
{
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    field->value.ullVal = value;
    return NVML_SUCCESS;
}

static nvmlReturn_t nvlink_field(nvmlDevice_t device, nvmlFieldValue_t *field, enum rate rate)
{
    if (node->gpus[device->unit.gpu].mig)
        return NVML_ERROR_NOT_SUPPORTED;
    unsigned links = device_model(device)->nvlinks;
    bool all = field->scopeId == UINT_MAX;
    REQUIRE(all || field->scopeId < links);
    return large_field(field, 1024 * device->timeline.totals[rate] / (all ? 1 : links));
}

static nvmlReturn_t read_field(nvmlDevice_t device, nvmlFieldValue_t *field)
{
    const struct model *model = device_model(device);
    switch (field->fieldId) {
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: return nvlink_field(device, field, NVLINK_TX);
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: return nvlink_field(device, field, NVLINK_RX);
    case NVML_FI_DEV_NVLINK_LINK_COUNT: return small_field(field, model->nvlinks);
    case NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION: return large_field(field, energy_mj(device));
    case NVML_FI_DEV_MEMORY_TEMP: return small_field(field, device->timeline.temperature_c + 6);
    case NVML_FI_DEV_POWER_INSTANT: return small_field(field, power_mw(device, false));
    case NVML_FI_DEV_POWER_AVERAGE:
        return model->averages_power ? small_field(field, power_mw(device, true))
                                     : NVML_ERROR_NOT_SUPPORTED;
    default: return NVML_ERROR_NOT_SUPPORTED;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields)
{
    ENTER(device, GPU_ONLY);
    REQUIRE(fields);
    for (int i = 0; i < count; i++) {
        fields[i].timestamp = device->timeline.time + node->unix_offset;
        fields[i].latencyUsec = 0;
        fields[i].nvmlReturn = read_field(device, &fields[i]);
    }
    return NVML_SUCCESS;
}

/* These boards have no fan, and no load uses their video engines. */

nvmlReturn_t nvmlDeviceGetFanSpeed(nvmlDevice_t device, unsigned *percent)
{
    ENTER(device, GPU_ONLY);
    return NVML_ERROR_NOT_SUPPORTED;
}

static nvmlReturn_t idle_engine(unsigned *percent, unsigned *period_us)
{
    REQUIRE(percent && period_us);
    *percent = 0;
    *period_us = SECOND / UTIL_RING.per_second;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned *percent,
                                             unsigned *period_us)
{
    ENTER(device, GPU_WITHOUT_MIG);
    return idle_engine(percent, period_us);
}

nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned *percent,
                                             unsigned *period_us)
{
    ENTER(device, GPU_WITHOUT_MIG);
    return idle_engine(percent, period_us);
}
