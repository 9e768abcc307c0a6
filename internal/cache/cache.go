// Package cache is the one kind of cache that Keel has: least recently used, and bounded in
// bytes. Begin with [New]. The order of use is that of golang-lru, which can only count entries.
package cache

import (
	"math"
	"reflect"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// entryOverhead is what an entry costs in the map and the list, so that tiny ones are bounded too.
const entryOverhead = 128

// Cache holds values of up to a number of bytes in all. It is safe for concurrent use.
type Cache[K comparable, V any] struct {
	limit int

	mu      sync.Mutex
	entries *simplelru.LRU[K, entry[V]]
	bytes   int
}

type entry[V any] struct {
	value V
	bytes int
}

// New returns an empty cache that holds up to limit bytes.
func New[K comparable, V any](limit int) *Cache[K, V] {
	c := &Cache[K, V]{limit: limit}
	// It fails only for a size under 1.
	c.entries, _ = simplelru.NewLRU(math.MaxInt, func(_ K, e entry[V]) { c.bytes -= e.bytes })
	return c
}

// Get returns a key's value, and marks it as used.
func (c *Cache[K, V]) Get(key K) (V, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, ok := c.entries.Get(key)
	return e.value, ok
}

// Add stores a value, as large as [SizeOf] finds it and its key. It reports whether
// the cache dropped anything to stay within its limit, which may be that value.
func (c *Cache[K, V]) Add(key K, value V) (dropped bool) {
	return c.AddSized(key, value, SizeOf(&key)+SizeOf(&value))
}

// AddSized is [Cache.Add] for a value that [SizeOf] cannot measure.
func (c *Cache[K, V]) AddSized(key K, value V, bytes int) (dropped bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.add(key, value, bytes)
}

// GetOrAdd returns a key's value, or else stores and returns the one given, whose size is bytes.
func (c *Cache[K, V]) GetOrAdd(key K, value V, bytes int) V {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries.Get(key); ok {
		return e.value
	}
	c.add(key, value, bytes)
	return value
}

// Resize records the new size of a key's value, if it has one.
func (c *Cache[K, V]) Resize(key K, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries.Peek(key); ok {
		c.add(key, e.value, bytes)
	}
}

func (c *Cache[K, V]) add(key K, value V, bytes int) (dropped bool) {
	bytes += entryOverhead
	if bytes > c.limit {
		c.entries.Remove(key)
		return true // It would push out all the others, and then itself.
	}
	replaced, _ := c.entries.Peek(key)
	c.entries.Add(key, entry[V]{value, bytes})
	c.bytes += bytes - replaced.bytes
	for c.bytes > c.limit {
		c.entries.RemoveOldest()
		dropped = true
	}
	return dropped
}

// Remove drops a key.
func (c *Cache[K, V]) Remove(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Remove(key)
}

// Purge drops every key.
func (c *Cache[K, V]) Purge() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Purge()
}

var timeType = reflect.TypeFor[time.Time]()

// SizeOf estimates the bytes that a value keeps in memory. It must be plain data with
// no cycle, which nothing changes meanwhile. What it refers to twice counts twice.
func SizeOf[T any](value *T) int { return referredTo(reflect.ValueOf(value)) }

func sizeOf(v reflect.Value) int { return int(v.Type().Size()) + referredTo(v) }

// referredTo counts what lies outside the value itself.
func referredTo(v reflect.Value) (bytes int) {
	switch v.Kind() {
	case reflect.String:
		return v.Len()
	case reflect.Pointer, reflect.Interface:
		if !v.IsNil() {
			return sizeOf(v.Elem())
		}
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			return v.Cap()
		}
		for i := range v.Len() {
			bytes += sizeOf(v.Index(i))
		}
	case reflect.Map:
		// Not a range over Seq2, whose closure would put bytes on the heap in every call.
		for entries := v.MapRange(); entries.Next(); {
			bytes += sizeOf(entries.Key()) + sizeOf(entries.Value())
		}
	case reflect.Struct:
		if v.Type() == timeType {
			return 0 // Its location is shared.
		}
		for i := range v.NumField() { //nolint:modernize // Fields also describes each, which is slow.
			bytes += referredTo(v.Field(i))
		}
	default:
	}
	return bytes
}
