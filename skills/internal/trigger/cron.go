package trigger

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// Schedule says when a trigger of type schedule fires.
type Schedule interface {
	// Next returns the first tick after a time.
	Next(after time.Time) time.Time
}

var cronNicknames = map[string]string{
	"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0",
	"@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *",
}

// parseCron reads the time fields of a crontab line as Vixie cron and cronie do. It also takes what they
// refuse where the meaning is plain, such as FRI-MON.
//
// No library does both. robfig/cron refuses a range that wraps. Its fork netresearch/go-cron counts Sunday
// twice in one, so FRI-TUE/2 has Monday, and refuses */90. Neither takes */2 for a star in the rule for days.
func parseCron(line string, zone *time.Location) (Schedule, error) {
	fields := strings.Fields(strings.ToLower(line))
	if len(fields) == 1 {
		fields = strings.Fields(cmp.Or(cronNicknames[fields[0]], fields[0]))
	}
	switch {
	case len(fields) == 2 && fields[0] == "@every":
		return parseInterval(fields[1])
	case slices.Equal(fields, []string{"@reboot"}):
		return nil, errors.New("@reboot has no meaning where several processes share a schedule; use a trigger of type event, and kctl emit at start-up")
	case len(fields) > 0 && fields[0][0] == '@':
		return nil, fmt.Errorf("%q is not valid cron; use @hourly, @daily, @weekly, @monthly, @yearly, or @every with a duration such as 90s", line)
	case strings.Contains(line, "="):
		return nil, fmt.Errorf("cron needs five fields and no variable, and not %q; give a zone as the trigger's timezone", line)
	case len(fields) != 5:
		return nil, fmt.Errorf(`cron needs five fields (minute, hour, day, month, weekday), such as "0 9 * * 1-5", and not %q`, line)
	}
	c, err := parseCrontab(fields)
	if err != nil {
		return nil, fmt.Errorf("%q is not valid cron: %w", line, err)
	}
	if c.Next(time.Now()).IsZero() {
		return nil, fmt.Errorf("%q names a day that never comes", line)
	}
	const everyHour = 1<<24 - 1
	if c.hours != everyHour {
		return wallClock{c, zone}, nil
	}
	c.zone = zone
	return c, nil
}

// interval is the schedule of @every, in whole seconds.
type interval time.Duration

func parseInterval(written string) (Schedule, error) {
	d, err := text.ParseDuration(written)
	if err != nil || d <= 0 {
		return nil, fmt.Errorf("@every needs a duration above zero, such as 90s, 2h or 7d, and not %q", written)
	}
	return interval(max(d.Truncate(time.Second), time.Second)), nil
}

func (i interval) Next(after time.Time) time.Time {
	return after.Truncate(time.Second).Add(time.Duration(i))
}

// crontab is the five fields of a line. It fires whenever a zone's clocks show a time that they match.
type crontab struct {
	minutes, hours, days, months, weekdays bitSet
	// eitherDay says that a day need match only one of days and weekdays.
	eitherDay bool
	zone      *time.Location
}

type bitSet uint64

func (s bitSet) has(n int) bool { return s&(1<<n) != 0 }

// parseCrontab returns a schedule in UTC.
func parseCrontab(fields []string) (crontab, error) {
	// Cron looks only at the first character, so */2 beside a weekday must match as well as the weekday.
	isStar := func(field string) bool { return field[0] == '*' || field[0] == '?' }
	c := crontab{eitherDay: !isStar(fields[2]) && !isStar(fields[4]), zone: time.UTC}
	for i, set := range []*bitSet{&c.minutes, &c.hours, &c.days, &c.months, &c.weekdays} {
		// Every process must pick the same value for a ~, so the line itself is the seed.
		seed := int(crc32.ChecksumIEEE(fmt.Append(nil, i, fields)) >> 1)
		for item := range strings.SplitSeq(fields[i], ",") {
			values, err := cronFields[i].parseItem(item, seed)
			if err != nil {
				return c, err
			}
			*set |= values
		}
	}
	return c, nil
}

// Next returns the zero time if no day matches.
func (c crontab) Next(after time.Time) time.Time {
	const longestGap = 41 // In years, between two leap days that fall on one weekday.
	end := after.AddDate(longestGap, 0, 0)
	for t := after.Truncate(time.Minute).Add(time.Minute).In(c.zone); t.Before(end); {
		switch {
		case !c.hours.has(t.Hour()) || !c.matchesDay(t):
			t = t.Add(time.Duration(60-t.Minute()) * time.Minute)
		case !c.minutes.has(t.Minute()):
			t = t.Add(time.Minute)
		default:
			return t
		}
	}
	return time.Time{}
}

func (c crontab) matchesDay(t time.Time) bool {
	day, weekday := c.days.has(t.Day()), c.weekdays.has(int(t.Weekday()))
	return c.months.has(int(t.Month())) && (day && weekday || c.eitherDay && (day || weekday))
}

// cronField is the values that one of the five fields may have.
type cronField struct {
	name      string
	low, high int
	// names has a name for each value, from low.
	names []string
}

const weekdayField = "weekday"

var cronFields = [5]cronField{
	{name: "minute", high: 59},
	{name: "hour", high: 23},
	{name: "day", low: 1, high: 31},
	{name: "month", low: 1, high: 12, names: strings.Fields("january february march april may june july august september october november december")},
	{name: weekdayField, high: 6, names: strings.Fields("sunday monday tuesday wednesday thursday friday saturday")},
}

func (f cronField) size() int { return f.high - f.low + 1 }

// parseItem reads one item of a list: *, a value, a range a-b, or a pick a~b, and perhaps a /step.
func (f cronField) parseItem(item string, seed int) (values bitSet, err error) {
	span, writtenStep, hasStep := strings.Cut(item, "/")
	step := 1
	if hasStep {
		step, err = strconv.Atoi(writtenStep)
		if err != nil || step < 1 {
			return 0, fmt.Errorf("the step in the %s %q must be a number above zero", f.name, item)
		}
	}
	first, last, err := f.parseSpan(span, hasStep)
	if err != nil {
		return 0, err
	}
	for last < first { // The range wraps, as FRI-SUN and 22-2 do.
		last += f.size()
	}
	step = min(step, last-first+1)
	switch isPick := strings.Contains(span, "~"); {
	case isPick && hasStep:
		first += seed % step
	case isPick:
		first += seed % (last - first + 1)
		last = first
	}
	for n := first; n <= last; n += step {
		values |= 1 << (f.low + (n-f.low)%f.size())
	}
	return values, nil
}

func (f cronField) parseSpan(span string, hasStep bool) (first, last int, err error) {
	low, high := strconv.Itoa(f.low), strconv.Itoa(f.high)
	from, to, isRange := strings.Cut(span, "-")
	switch {
	case span == "*", span == "?":
		from, to = low, high
	case strings.Contains(span, "~"):
		from, to, _ = strings.Cut(span, "~")
		from, to = cmp.Or(from, low), cmp.Or(to, high)
	case isRange:
	case hasStep:
		to = high
	default:
		to = from
	}
	first, firstErr := f.parseValue(from)
	last, lastErr := f.parseValue(to)
	return first, last, cmp.Or(firstErr, lastErr)
}

// parseValue reads a number, or three or more letters of a name.
func (f cronField) parseValue(written string) (int, error) {
	named := slices.IndexFunc(f.names, func(name string) bool { return len(written) >= 3 && strings.HasPrefix(name, written) })
	if named >= 0 {
		return f.low + named, nil
	}
	high := f.high
	if f.name == weekdayField {
		high = 7 // Sunday again.
	}
	n, err := strconv.Atoi(written)
	if err == nil && n >= f.low && n <= high {
		return n, nil
	}
	if f.names != nil {
		return 0, fmt.Errorf("the %s must be from %d to %d, or a name such as %.3s, and not %q", f.name, f.low, high, f.names[1], written)
	}
	return 0, fmt.Errorf("the %s must be from %d to %d, and not %q", f.name, f.low, high, written)
}

// wallClock evaluates a schedule in UTC, and reads the result as a time on a zone's clocks. A time of day
// then fires exactly once on the days when daylight saving changes, and not twice or never.
type wallClock struct {
	utc  crontab
	zone *time.Location
}

func (w wallClock) Next(after time.Time) time.Time {
	for clock := w.utc.Next(sameClock(after.In(w.zone), time.UTC)); !clock.IsZero(); clock = w.utc.Next(clock) {
		next := sameClock(clock, w.zone)
		// A time that the clocks skip may be placed before the gap. It belongs after.
		next = next.Add(max(0, clock.Sub(sameClock(next, time.UTC))))
		if next.After(after) {
			return next
		}
	}
	return time.Time{}
}

func sameClock(t time.Time, zone *time.Location) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), t.Second(), 0, zone)
}
