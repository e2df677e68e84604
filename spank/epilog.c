/* After the job's last step: remove the record, which tells the courier that the job has ended. */
#include <poll.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "child.h"
#include "courier.h"
#include "hooks.h"
#include "log.h"
#include "notices.h"
#include "record.h"

/*
 * The node is held until the rows are Parquet, so that a dependent job finds them, but no longer
 * than this. The courier goes on regardless, and nothing waits for the report.
 */
#define LONGEST_WAIT_MS 2000

static void log_notices(int fifo, const char *job_id)
{
	static char bytes[65536];
	ssize_t size = read(fifo, bytes, sizeof bytes);
	struct notices notices;

	notices_parse(bytes, size > 0 ? (size_t)size : 0, &notices);
	if (notices.warning[0])
		log_for_admin("job %s: %s", job_id, notices.warning);
	if (notices.trouble[0])
		log_for_admin("job %s: %s", job_id, notices.trouble);
}

static void await_release(int courier)
{
	long long deadline = child_clock_ms() + LONGEST_WAIT_MS;

	while (flock(courier, LOCK_EX | LOCK_NB) < 0 && child_clock_ms() < deadline)
		poll(NULL, 0, 5);
}

void epilog_run(spank_t spank, const struct settings *settings)
{
	static struct environment environment;
	struct user user = {0};
	int record = record_open(spank, settings);

	if (record < 0)
		return;
	/* There is no user in it if no step ran here, and then nothing was sampled. */
	bool sampled = record_read_environment(record, &environment) && record_read_user(record, &user) &&
		       !job_is_too_young(&environment);
	int courier = record_open_courier(record), notices = record_open_notices(record);
	if (sampled)
		courier_start(record, settings, &user, &environment);
	record_remove(spank, settings);
	if (write(courier, &(char){REQUEST_QUIT}, 1) == 1 && sampled) {
		await_release(courier);
		log_notices(notices, environment_get(&environment, "PYMON_JOB_ID"));
	}
	close(courier);
	close(notices);
	close(record);
	free(user.groups);
}
