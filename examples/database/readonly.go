package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

const (
	mostRows     = 100
	longestValue = 1 << 20
)

// reader runs any SQL that it is given, and never looks at its text: SQLite does the refusing.
type reader struct{ db *sql.DB }

// table is a query's result. SQL's NULL is nil.
type table struct {
	Columns []string    `json:"columns"`
	Rows    [][]*string `json:"rows"`
	// More says that rows are left out.
	More bool `json:"more,omitempty"`
}

func openReader(ctx context.Context, path string) (reader, error) {
	abs, err := filepath.Abs(path)
	if err != nil {
		return reader{}, err
	}
	uri := url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(abs), "/"), RawQuery: "mode=ro"}
	db, err := sql.Open("sqlite", uri.String())
	if err != nil {
		return reader{}, err
	}
	r := reader{db}
	if _, err := r.schema(ctx); err != nil {
		return reader{}, errors.Join(fmt.Errorf("cannot read %s as a SQLite database: %w", path, err), db.Close())
	}
	return r, nil
}

// onlyReads is asked about each thing that a statement would do, as SQLite compiles it. It is needed
// because mode=ro guards only this file: ATTACH and VACUUM INTO reach others, and PRAGMA changes settings.
func onlyReads(action sqlite.AuthorizerActionCode, _, _, _, _ string) sqlite.AuthorizerReturnCode {
	switch action {
	case sqlite.AuthSelect, sqlite.AuthRead, sqlite.AuthFunction, sqlite.AuthRecursive:
		return sqlite.AuthorizerOK
	default:
		return sqlite.AuthorizerDeny
	}
}

func guard(conn *sql.Conn) error {
	if _, err := sqlite.Limit(conn, sqlite3.SQLITE_LIMIT_LENGTH, longestValue); err != nil {
		return err
	}
	return conn.Raw(func(driver any) error { return driver.(sqlite.AuthorizerRegisterer).RegisterAuthorizer(onlyReads) })
}

func (r reader) schema(ctx context.Context) (string, error) {
	var schema string
	err := r.db.QueryRowContext(ctx, `SELECT coalesce(group_concat(sql || ';', char(10)), '') FROM sqlite_schema`).Scan(&schema)
	return schema, err
}

func (r reader) query(ctx context.Context, statement string) (table, error) {
	conn, err := r.db.Conn(ctx)
	if err != nil {
		return table{}, err
	}
	defer conn.Close()
	if err := guard(conn); err != nil {
		return table{}, err
	}
	rows, err := conn.QueryContext(ctx, statement)
	if err != nil {
		return table{}, err
	}
	defer rows.Close()
	return collect(rows)
}

func collect(rows *sql.Rows) (t table, err error) {
	t.Columns, err = rows.Columns()
	if err != nil {
		return table{}, err
	}
	for rows.Next() {
		t.More = len(t.Rows) == mostRows
		if t.More {
			break
		}
		row, targets := make([]*string, len(t.Columns)), make([]any, len(t.Columns))
		for i := range row {
			targets[i] = &row[i]
		}
		if err := rows.Scan(targets...); err != nil {
			return table{}, err
		}
		t.Rows = append(t.Rows, row)
	}
	return t, rows.Err()
}
