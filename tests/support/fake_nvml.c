/* A stand-in for libnvidia-ml.so.1, loaded by the real pynvml binding.
 *
 * Every call reads the file named by FAKE_NVML, whose lines are "key value". A device's keys start with
 * its handle: "1.name", "1.memory". A value of "!15" answers with that error code, "!hang" never returns,
 * and "!crash" ends the process. A missing key answers NotSupported.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, SLICES_FROM = 100 };
typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char legacy_id[16]; unsigned domain, bus; } Pci;

static char value[4096];

static int look_up(intptr_t device, const char *name) {
    char key[64], line[4096];
    int length = snprintf(key, sizeof key, "%d.%s ", (int)device, name), found = 0;
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    while (file && !found && fgets(line, sizeof line, file)) found = !strncmp(line, key, length);
    if (file) fclose(file);
    if (!found) return NOT_SUPPORTED;
    line[strcspn(line, "\n")] = 0;
    strcpy(value, line + length);
    while (!strcmp(value, "!hang")) pause();
    if (!strcmp(value, "!crash")) raise(SIGSEGV);
    return value[0] == '!' ? atoi(value + 1) : OK;
}

static int text(intptr_t device, const char *name, char *out, unsigned size) {
    int status = look_up(device, name);
    if (!status) snprintf(out, size, "%s", value);
    return status;
}

static int number(intptr_t device, const char *name, unsigned *out) {
    int status = look_up(device, name);
    if (!status) *out = strtoul(value, NULL, 10);
    return status;
}

/* The value is pairs of a pid and its bytes. */
static int processes(intptr_t device, const char *name, unsigned *count, Process *out) {
    int status = look_up(device, name), taken;
    unsigned room = *count;
    Process one = {0};
    if (status) return status;
    *count = 0;
    for (char *at = value; sscanf(at, "%u %llu%n", &one.pid, &one.used, &taken) == 2; at += taken, ++*count)
        if (*count < room) out[*count] = one;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

const char *nvmlErrorString(int status) { return "Fake Error"; }
int nvmlInitWithFlags(unsigned flags) { return look_up(0, "init"); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(0, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *out) {
    return look_up(*out = index + 1, "handle");
}

int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t d, unsigned slot, intptr_t *out) {
    return look_up(*out = d * SLICES_FROM + slot, "handle") ? NOT_FOUND : OK;
}

int nvmlDeviceGetMemoryInfo(intptr_t d, Memory *out) {
    int status = look_up(d, "memory");
    if (!status) sscanf(value, "%llu %llu", &out->total, &out->used), out->free = out->total - out->used;
    return status;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t d, MemoryV2 *out) {
    Memory memory;
    int status = nvmlDeviceGetMemoryInfo(d, &memory);
    if (status) return status;
    out->reserved = look_up(d, "reserved") ? 0 : strtoull(value, NULL, 10);
    out->total = memory.total, out->used = memory.used, out->free = memory.free - out->reserved;
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t d, int *major, int *minor) {
    int status = look_up(d, "capability");
    if (!status) sscanf(value, "%d%*c%d", major, minor);
    return status;
}

int nvmlDeviceGetPciInfo_v3(intptr_t d, Pci *out) { return number(d, "bus", &out->bus); }

int nvmlDeviceGetTotalEccErrors(intptr_t d, int kind, int counter, u64 *out) {
    *out = 0;
    return number(d, "ecc", (unsigned *)out);
}

int nvmlDeviceGetName(intptr_t d, char *out, unsigned size) { return text(d, "name", out, size); }
int nvmlDeviceGetUUID(intptr_t d, char *out, unsigned size) { return text(d, "uuid", out, size); }
int nvmlDeviceGetUtilizationRates(intptr_t d, unsigned *out) { return number(d, "utilization", out); }
int nvmlDeviceGetTemperature(intptr_t d, int sensor, unsigned *out) { return number(d, "temperature", out); }
int nvmlDeviceGetPowerUsage(intptr_t d, unsigned *out) { return number(d, "power", out); }
int nvmlDeviceGetEnforcedPowerLimit(intptr_t d, unsigned *out) { return number(d, "power_limit", out); }
int nvmlDeviceGetMigMode(intptr_t d, unsigned *now, unsigned *next) { return number(d, "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t d, unsigned *out) { return *out = 7, OK; }

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t d, unsigned *count, Process *out) {
    return processes(d, "processes", count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t d, unsigned *count, Process *out) {
    return processes(d, "graphics", count, out);
}
