package skills

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAScriptsPurposeComesFromItsHeader(t *testing.T) {
	for _, head := range []string{
		"#!/bin/sh\n# Fills in a form.\necho hi\n# Not this.",
		"#!/bin/bash\nset -euo pipefail\n\n#########\n# fill.sh\n#\n# Description: Fills in a form.\n# Usage: fill.sh FILE\n",
		"# shellcheck disable=SC2086\n# Usage: fill.sh FILE\n#\n# Fills in\n# a form. Then it exits.",
		"#!/usr/bin/env python3\n# -*- coding: utf-8 -*-\n\"\"\"Fills in a form.\"\"\"\nimport os",
		"# /// script\n# dependencies = [\"pypdf\"]\n# ///\nr'''\nFills in a form.\n\nMore.\n'''",
		"# Copyright 2026 Acme\n#\n# Licensed under the Apache License, Version 2.0;\n# you may not use this file.\n#\n#   http://example.com/LICENSE\n\n\"\"\"Fills in a form.\nArgs:\n  x\n\"\"\"",
		"# Acme Forms is free software; you can redistribute it\n# under the GPL.\n\n# You should have received a copy.\n\n# Fills in a form.",
		"import sys\n\n# Fills in a form.\n",
		"'use strict';\n/* eslint-disable */\n/**\n * @file Fills in a form.\n * @param x\n */",
		"// SPDX-License-Identifier: MIT\n// Fills in a form.\npackage main",
		"#Requires -Version 7\n<#\n.SYNOPSIS\n  Fills in a form.\n.DESCRIPTION\n  More.\n#>",
		"@echo off\nREM Fills in a form.",
		"-- Fills in a form.\nSELECT 1;",
	} {
		assert.Equal(t, "Fills in a form.", purposeOf("scripts/fill.sh", head), head)
	}
	for _, head := range []string{"", "#!/bin/sh\nTOKEN=abc\n# Retry twice.", "def f():\n  \"\"\"A helper.\"\"\"", "# Copyright 2026 Acme"} {
		assert.Empty(t, purposeOf("scripts/fill.sh", head), head)
	}
	long := purposeOf("a.sh", "# \x1b[2J"+strings.Repeat("長い ", 500))
	assert.LessOrEqual(t, len([]rune(long)), summaryWidth+1)
	assert.NotContains(t, long, "\x1b")
}
