/* The part of gpu-load that is real: CPU time, resident memory and reads. Each lasts until exit. */
#pragma once

void hold_ram(double mib);
void spin_threads(int count);
void read_steadily(double mib_s);
