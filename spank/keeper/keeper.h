#pragma once

/* The descriptors that the plugin hands to the keeper. They are all that it has. */
enum {
	/* A pipe from an ordinary step: any byte, or its end, says stop. An adopted keeper has none. */
	KEEPER_STOP_FD = 0,
	/* A FIFO. Its flock is the right to sample, and the holder reads the requests below from it. */
	KEEPER_LOCK_FD = 1,
	/* A FIFO, so that a user's process cannot fill the node's disk: lines of a kind and text. */
	KEEPER_NOTICES_FD = 2,
};

/* With KEEPER_COURIER_FLAG, it gets these instead. */
enum {
	/* A FIFO. Its flock says that the courier has work for the epilog to wait for. */
	COURIER_LOCK_FD = 0,
	COURIER_NOTICES_FD = 1,
	/* The record's variables, to read only. Steps add to them. */
	COURIER_ENVIRONMENT_FD = 2,
};

#define KEEPER_ADOPTED_FLAG "--adopted"
#define KEEPER_COURIER_FLAG "--courier"
/* Unix seconds before which no sampler is started, unless the second variable is set too. */
#define START_AT_VARIABLE "PYMON_START_AT"
#define STARTED_VARIABLE "PYMON_STARTED_EARLY"

/* Every request also asks for partial rows. */
#define REQUEST_ROWS '\0'
#define REQUEST_START 'S'
#define REQUEST_QUIT 'Q'

#define NOTICE_TROUBLE 'T'
#define NOTICE_RECOVERED 'R'
#define NOTICE_WARNING 'W'
#define NOTICE_SIZE 512
