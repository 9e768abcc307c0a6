package config

import _ "embed"

//go:generate go test -run TestTheSchemaFollowsTheTypes -update

// Schema is the JSON Schema of keel.yaml, made from [File] and its doc comments.
//
//go:embed keel.schema.json
var Schema string
