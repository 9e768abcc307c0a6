package skills

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // Windows and small containers have no zones of their own.

	"github.com/robfig/cron/v3"
)

func loadZone(name string) (*time.Location, error) {
	zone, err := time.LoadLocation(name)
	if err != nil || name == "Local" { // Each process could have another.
		return nil, fmt.Errorf("%q is not a time zone, such as Europe/Paris", name)
	}
	return zone, nil
}

// toSeven finds what cron allows in the day of the week, and the parser does not: 7 for Sunday.
var toSeven = regexp.MustCompile(`^(?:([0-7])-)?7(?:/([1-9]))?$`)

func sundayAsZero(weekdays string) string {
	var days []string
	for part := range strings.SplitSeq(weekdays, ",") {
		m := toSeven.FindStringSubmatch(part)
		if m == nil {
			days = append(days, part)
			continue
		}
		first, _ := strconv.Atoi(cmp.Or(m[1], "7"))
		step, _ := strconv.Atoi(cmp.Or(m[2], "1"))
		for day := first; day <= 7; day += step {
			days = append(days, strconv.Itoa(day%7))
		}
	}
	return strings.Join(days, ",")
}

func parseCron(line string, zone *time.Location) (cron.Schedule, error) {
	fields := strings.Fields(line)
	switch {
	case strings.HasPrefix(line, "@"):
	case len(fields) != 5 || strings.Contains(line, "="):
		return nil, fmt.Errorf(`cron needs five fields (minute, hour, day, month, weekday), such as "0 9 * * 1-5", and not %q`, line)
	default:
		fields[4] = sundayAsZero(fields[4])
	}
	schedule, err := cron.ParseStandard(strings.Join(fields, " "))
	if err != nil {
		return nil, fmt.Errorf("%q is not valid cron: %w", line, err)
	}
	if spec, ok := schedule.(*cron.SpecSchedule); ok {
		const everyHour = 1<<24 - 1
		if spec.Location = zone; spec.Hour&everyHour != everyHour {
			spec.Location, schedule = time.UTC, wallClock{spec, zone}
		}
	}
	if schedule.Next(time.Now()).IsZero() {
		return nil, fmt.Errorf("%q names a day that never comes", line)
	}
	return schedule, nil
}

// wallClock reads a schedule in UTC as times on a zone's clocks. A time of day then
// comes once on the days that clocks change, where the parser has it twice or never.
type wallClock struct {
	utc  cron.Schedule
	zone *time.Location
}

func (w wallClock) Next(after time.Time) time.Time {
	for clock := w.utc.Next(sameClock(after.In(w.zone), time.UTC)); !clock.IsZero(); clock = w.utc.Next(clock) {
		next := sameClock(clock, w.zone)
		// A time that the clocks skip may be placed before the gap. It belongs after.
		if next = next.Add(max(0, clock.Sub(sameClock(next, time.UTC)))); next.After(after) {
			return next
		}
	}
	return time.Time{}
}

func sameClock(t time.Time, zone *time.Location) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), t.Second(), 0, zone)
}
