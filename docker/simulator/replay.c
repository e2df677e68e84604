/* Replays a CSV file with the columns of pymon's `gpu` table. Each row becomes one burst. */
#include "replay.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "command.h"
#include "loads.h"

enum { GPU_INDEX = RATES, TIME, DURATION, MEMORY, FIELDS, MAX_COLUMNS = 128 };

static const char *const NAMES[FIELDS] = {
    [UTIL] = "util_pct", [MEMORY_UTIL] = "memory_util_pct", [SM_ACTIVE] = "sm_active_pct",
    [OCCUPANCY] = "sm_occupancy_pct", [TENSOR] = "tensor_active_pct", [DRAM] = "dram_active_pct",
    [PCIE_RX] = "pcie_rx_mib_s", [NVLINK_TX] = "nvlink_tx_mib_s", [POWER] = "power_w",
    [GPU_INDEX] = "gpu_index", [TIME] = "time", [DURATION] = "duration_s",
    [MEMORY] = "memory_used_mib"};

struct row {
    double values[FIELDS];
    bool given[FIELDS];
};

/* One GPU's rows, and how far they have been played. */
struct track {
    struct row *rows;
    int count, next;
    usec due;
    struct load *burst;
};

static double parse_time(const char *text)
{
    struct tm parts = {0};
    const char *fraction = strptime(text, "%Y-%m-%d %H:%M:%S", &parts);
    if (!fraction)
        errx(BAD_USAGE, "time must be as in 2026-03-01 12:00:00.250Z, not '%s'", text);
    return timegm(&parts) + atof(fraction);
}

static int field_named(char *name)
{
    name += *name == '"';
    name[strcspn(name, "\"")] = 0;
    for (int field = 0; field < FIELDS; field++)
        if (NAMES[field] && strcmp(name, NAMES[field]) == 0)
            return field;
    return -1;
}

static void read_tracks(const char *path, struct track *tracks, int count)
{
    FILE *file = fopen(path, "r");
    if (!file)
        err(1, "%s", path);
    int fields[MAX_COLUMNS], columns = 0;
    char *line = NULL;
    for (size_t size = 0; getline(&line, &size, file) > 0;) {
        char *rest = line;
        line[strcspn(line, "\r\n")] = 0;
        if (!columns) {
            while (rest && columns < MAX_COLUMNS)
                fields[columns++] = field_named(strsep(&rest, ","));
            continue;
        }
        struct row row = {0};
        for (int column = 0; rest && column < columns; column++) {
            int field = fields[column];
            char *cell = strsep(&rest, ",");
            if (field >= 0 && (row.given[field] = *cell))
                row.values[field] =
                    field == TIME ? parse_time(cell) : parse_number(NAMES[field], cell, 0, 1e9);
        }
        if (!row.given[UTIL] || !(row.given[DURATION] || row.given[TIME]))
            errx(BAD_USAGE, "each row of %s needs util_pct, and duration_s or time", path);
        if (row.values[GPU_INDEX] >= count)
            errx(1, "%s has a GPU %.0f, but only %d are visible", path, row.values[GPU_INDEX], count);
        struct track *track = &tracks[(int)row.values[GPU_INDEX]];
        if (!row.given[DURATION] && track->count)
            row.values[DURATION] = row.values[TIME] - track->rows[track->count - 1].values[TIME];
        if (!(track->rows = realloc(track->rows, (track->count + 1) * sizeof row)))
            abort();
        track->rows[track->count++] = row;
    }
    free(line);
    fclose(file);
}

static bool play_next(struct state *state, struct track *track, struct load *context, bool has_peers,
                      double speed)
{
    const struct row *row = &track->rows[track->next++];
    struct load draft = {.unit = context->unit, .is_burst = true, .context = context->index};
    set_rates(state, &draft, has_peers, row->values, row->given);
    struct load *earlier = track->burst;
    if (!(track->burst = start_loads(state, &draft, 1, NEVER)))
        return false;
    if (earlier)
        earlier->end = track->burst->start;
    if (row->given[MEMORY])
        context->memory_mib = fmin(row->values[MEMORY], capacity_mib(state, context->unit));
    track->due += row->values[DURATION] / speed * SECOND;
    return true;
}

int replay(struct state *state, const struct unit *units, int count, const char *path, double speed)
{
    static struct track tracks[MAX_UNITS];
    struct load drafts[MAX_UNITS] = {0};
    read_tracks(path, tracks, count);
    for (int i = 0; i < count; i++)
        drafts[i].unit = units[i];
    struct load *contexts = start_loads(state, drafts, count, NEVER);
    if (!contexts)
        return 1;
    for (;;) {
        usec elapsed = now() - contexts->start, wait = NEVER;
        for (int i = 0; i < count; i++) {
            struct track *track = &tracks[i];
            contexts[i].heartbeat = now();
            while (track->due <= elapsed && track->next < track->count)
                if (!play_next(state, track, &contexts[i], count > 1, speed))
                    return 1;
            if (track->due > elapsed && track->due - elapsed < wait)
                wait = track->due - elapsed;
        }
        if (wait == NEVER)
            return 0;
        sleep_for(wait < HEARTBEAT ? wait : HEARTBEAT);
    }
}
