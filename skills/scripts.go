package skills

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/internal/text"
)

var scriptExtensions = strings.Fields(".sh .bash .zsh .py .js .mjs .cjs .ts .rb .pl .php .lua .ps1 .bat .cmd")

var (
	// lineComment captures the text of a comment in any common scripting language.
	lineComment = regexp.MustCompile(`^(?:#+|//[/!]?|--+|::|;+|(?i:@?rem\b))(.*)`)
	// blockComment captures what opens a block comment or a docstring, and the text after it.
	blockComment = regexp.MustCompile(`^(?:[rRuU]?("""|''')|(/\*|<#|--\[\[|=begin))(.*)`)
	blockEnds    = map[string]string{`"""`: `"""`, `'''`: `'''`, "/*": "*/", "<#": "#>", "--[[": "]]", "=begin": "=end"}
	// preamble matches the code that may come before a header comment.
	preamble = regexp.MustCompile(`^(?i:#!|set [-+]|@echo off|<\?php|["']use strict|use (strict|warnings)|from \S+ import |import )`)

	// directive matches a line of a comment that is written for a tool.
	directive = regexp.MustCompile(`^(?i:mode:|(en)?coding[:=]|vim?:|shellcheck |(pylint|flake8|ruff|mypy|pyright|type|fmt|frozen_string_literal):|` +
		`noqa|eslint|@ts-|go:|spdx-|requires -|<reference |(author|version|date|created|file|filename):|@(author|version|module)|\.synopsis$)`)
	// notPurpose matches a paragraph that is a licence, or says how to call the script.
	notPurpose = regexp.MustCompile(`(?i)^(copyright|\(c\)|©|usage\b|@?licen[cs]e(d|:|$)|mit license|permission is hereby|the above copyright|` +
		`unless required by|you may obtain|this (program|source code|software) is|the software is|https?://\S+$)|` +
		`is free software|is distributed in the hope|should have received a copy`)
	purposeLabel = regexp.MustCompile(`^(?i:(description|purpose|summary):|@(file|fileoverview|description|brief)\b)\s*`)
)

func isScript(f file, head string) bool {
	switch extension := strings.ToLower(path.Ext(f.name)); f.kind() {
	case "scripts":
		return extension != ".md"
	case "references", "templates":
		return false
	default:
		return slices.Contains(scriptExtensions, extension) || strings.HasPrefix(head, "#!")
	}
}

// purposeOf returns the first sentence of a script's header comment or docstring, or "" if it has none.
func purposeOf(name, head string) string {
	var paragraph []string
	for _, line := range append(headerOf(head), "") {
		line = strings.Trim(line, " \t*#=-!")
		isText := strings.ContainsFunc(line, unicode.IsLetter) && !directive.MatchString(line) && path.Base(line) != path.Base(name)
		startsAnother := notPurpose.MatchString(line) || strings.HasPrefix(line, "@") || strings.HasPrefix(line, ".") || strings.HasSuffix(line, ":")
		if len(paragraph) > 0 && (!isText || startsAnother) {
			if purpose := firstSentence(strings.Join(paragraph, " ")); purpose != "" {
				return purpose
			}
			paragraph = nil
		}
		if isText {
			paragraph = append(paragraph, line)
		}
	}
	return ""
}

func firstSentence(paragraph string) string {
	if notPurpose.MatchString(paragraph) {
		return ""
	}
	paragraph = purposeLabel.ReplaceAllString(paragraph, "")
	if end := sentenceEnd.FindStringIndex(paragraph); end != nil {
		paragraph = paragraph[:end[0]+strings.IndexByte(paragraph[end[0]:], ' ')]
	}
	return text.Line(paragraph, summaryWidth)
}

// sentenceEnd needs two letters before the stop and a capital after it, so that "e.g. CSV" is none.
var sentenceEnd = regexp.MustCompile(`\pL\pL\. \p{Lu}`)

// headerOf returns the text of the comments that come before a script's code, with a blank line between two.
func headerOf(head string) (lines []string) {
	var closer string // It ends the block that is open, if one is.
	for line := range strings.Lines(head) {
		line = strings.TrimSpace(line)
		if block := blockComment.FindStringSubmatch(line); block != nil && closer == "" {
			lines, closer, line = append(lines, ""), blockEnds[block[1]+block[2]], block[3]
		}
		comment := lineComment.FindStringSubmatch(line)
		switch {
		case closer == inlineMetadataEnd:
			if line == closer {
				closer = ""
			}
		case closer != "":
			inside, _, closed := strings.Cut(line, closer)
			lines = append(lines, inside)
			if closed {
				lines, closer = append(lines, ""), ""
			}
		case line == inlineMetadataEnd+" script":
			closer = inlineMetadataEnd
		case line == "", preamble.MatchString(line):
			lines = append(lines, "")
		case comment != nil:
			lines = append(lines, comment[1])
		default:
			return lines
		}
	}
	return lines
}

// inlineMetadataEnd closes the comment in which a Python script lists its dependencies.
const inlineMetadataEnd = "# ///"
