package trigger

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTicks(t *testing.T) {
	for _, c := range []struct {
		cron, zone string
		ticks      []string // The first is where to begin.
	}{
		{"30 1 * * *", "America/New_York", []string{"2026-10-31T12:00:00Z", "2026-11-01T05:30:00Z", "2026-11-02T06:30:00Z"}},
		{"30 2 * * *", "America/New_York", []string{"2026-03-07T12:00:00Z", "2026-03-08T07:30:00Z", "2026-03-09T06:30:00Z"}},
		{"30 2 * * *", "Europe/Paris", []string{"2026-03-28T12:00:00Z", "2026-03-29T01:30:00Z", "2026-03-30T00:30:00Z"}},
		{"0 * * * *", "America/New_York", []string{"2026-11-01T04:30:00Z", "2026-11-01T05:00:00Z", "2026-11-01T06:00:00Z"}},
		{"0 9 * * 6-7", "", []string{"2026-01-01T00:00:00Z", "2026-01-03T09:00:00Z", "2026-01-04T09:00:00Z", "2026-01-10T09:00:00Z"}},
		{"0 0 29 2 */7", "", []string{"2026-01-01T00:00:00Z", "2032-02-29T00:00:00Z", "2060-02-29T00:00:00Z"}},
		{"15 * * * mon", "Asia/Kolkata", []string{"2026-01-01T00:00:00Z", "2026-01-04T18:45:00Z", "2026-01-04T19:45:00Z"}},
		{"@every 2d", "", []string{"2026-01-01T00:00:07Z", "2026-01-03T00:00:07Z"}},
	} {
		compiled, _, err := Compile(Spec[string]{Type: typeSchedule, Cron: c.cron, Timezone: c.zone})
		require.NoError(t, err)
		at, err := time.Parse(time.RFC3339, c.ticks[0])
		require.NoError(t, err)
		for _, want := range c.ticks[1:] {
			at = compiled.Schedule.Next(at)
			assert.Equal(t, want, at.UTC().Format(time.RFC3339), "%s in %s", c.cron, c.zone)
		}
	}
}

func TestTheDayAndTheWeekdayCombineAsInCron(t *testing.T) {
	// The Mondays of June 2026 are 1, 8, 15, 22 and 29.
	for line, want := range map[string][]int{
		"0 0 */2 * mon":     {1, 15, 29},
		"0 0 */10,8 * mon":  {1, 8},
		"0 0 1-7 * */7":     {7},
		"0 0 */10 * */2":    {11, 21},
		"0 0 ? * mon":       {1, 8, 15, 22, 29},
		"0 0 2,3 * mon":     {1, 2, 3, 8, 15, 22, 29},
		"0 0 1-31/10 * mon": {1, 8, 11, 15, 21, 22, 29},
		"0 0 2,*/10 * mon":  {1, 2, 8, 11, 15, 21, 22, 29},
		"0 0 31 jun mon":    {1, 8, 15, 22, 29},
		"@weekly":           {7, 14, 21, 28},
	} {
		schedule, err := parseCron(line, time.UTC)
		require.NoError(t, err, line)
		var days []int
		for at := schedule.Next(time.Date(2026, 5, 31, 12, 0, 0, 0, time.UTC)); at.Before(time.Date(2026, 7, 1, 0, 0, 0, 0, time.UTC)); at = schedule.Next(at) {
			days = append(days, at.Day())
		}
		assert.Equal(t, want, days, line)
	}
}

func TestSpellingsOfOneSchedule(t *testing.T) {
	same := func(written, plain string) {
		got, err := parseCron(written, time.UTC)
		require.NoError(t, err, written)
		want, err := parseCron(plain, time.UTC)
		require.NoError(t, err, plain)
		assert.Equal(t, want, got, written)
	}
	for written, plain := range map[string]string{
		"7": "0", "5-7": "5,6,0", "1-7/2": "1,3,5,0", "2-7/2,1": "2,4,6,1", "*/7": "0", "mon": "1",
		"FRI-SUN": "5,6,0", "5-0": "5,6,0", "fri-7": "5,6,0", "Sat-Tue": "6,0,1,2", "FRI-TUE/2": "5,0,2", "7-2": "0,1,2", "7-0": "0",
		"MON-SUN": "*", "0-7": "*", "SUN-SUN": "0", "mon-sun/2": "1,3,5,0", "Tues,thursday": "2,4", "1/2": "1,3,5", "07": "0",
	} {
		same("0 9 * * "+written, "0 9 * * "+plain)
	}
	for written, plain := range map[string]string{
		"55-5/5 22-2 * * *": "55,0,5 22,23,0,1,2 * * *", "0 0 30-2 NOV-February *": "0 0 30,31,1,2 11,12,1,2 *",
		"5/20\t08  * * *": "5,25,45 8 * * *", "*/90 * * * *": "@hourly", "1/9223372036854775807 * * * *": "1 * * * *",
		"@MIDNIGHT": "0 0 * * *", "@annually": "0 0 1 1 *", "7~7 0 * * *": "7 0 * * *",
	} {
		same(written, plain)
	}
}

func TestATildePicksOneValueInItsRange(t *testing.T) {
	fields := strings.Fields("10~12 ~/12 * * *")
	c, err := parseCrontab(fields)
	require.NoError(t, err)
	assert.Contains(t, []bitSet{1 << 10, 1 << 11, 1 << 12}, c.minutes)
	assert.Equal(t, c.hours>>12, c.hours&(1<<12-1), "twelve hours apart")
	again, err := parseCrontab(fields)
	require.NoError(t, err)
	assert.Equal(t, c, again)
}

func TestBadCronNamesTheFix(t *testing.T) {
	for line, says := range map[string]string{
		"": "five fields", "0 0 9 * * *": "five fields", "CRON_TZ=UTC 0 9 * * *": "timezone", "@reboot": "kctl emit", "@often": "@hourly",
		"@every 0s": "above zero", "*/0 * * * *": "step", "60 * * * *": "minute must be from 0 to 59", "0 0 L * *": "day must be from 1 to 31",
		"0 0 * * 8": "weekday must be from 0 to 7", "0 0 * * mon#2": "such as mon", "0 0 * ju *": "month", "1,,2 * * * *": "minute",
		"-5 * * * *": "minute", "0 0 31 2 *": "never comes",
	} {
		_, err := parseCron(line, time.UTC)
		assert.ErrorContains(t, err, says, line)
	}
}
