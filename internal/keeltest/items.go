package keeltest

import "iter"

// Items returns what a list yields, up to its first error.
func Items[T any](list iter.Seq2[T, error]) (items []T, _ error) {
	for item, err := range list {
		if err != nil {
			return items, err
		}
		items = append(items, item)
	}
	return items, nil
}
