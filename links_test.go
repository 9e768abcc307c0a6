package keel_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	codeBlock   = regexp.MustCompile("(?ms)^ *```.*?^ *```$")
	codeSpan    = regexp.MustCompile("`[^`]*`")
	linkTarget  = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	headingLine = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func pagesOf(t *testing.T, patterns ...string) (pages []string) {
	for _, pattern := range patterns {
		found, _ := filepath.Glob(pattern)
		require.NotEmpty(t, found, pattern)
		pages = append(pages, found...)
	}
	return pages
}

func proseOf(t *testing.T, page string) string {
	content, err := os.ReadFile(page)
	require.NoError(t, err)
	return codeBlock.ReplaceAllString(strings.ReplaceAll(string(content), "\r", ""), "")
}

// anchorsOf names a page's headings as GitHub does.
func anchorsOf(t *testing.T, page string) (anchors []string) {
	for _, heading := range headingLine.FindAllStringSubmatch(proseOf(t, page), -1) {
		anchors = append(anchors, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return anchors
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	for _, page := range pagesOf(t, "*.md", "docs/*.md", "examples/README.md", "examples/*/README.md") {
		for _, link := range linkTarget.FindAllStringSubmatch(codeSpan.ReplaceAllString(proseOf(t, page), ""), -1) {
			if strings.Contains(link[1], "://") {
				continue
			}
			target := page
			path, anchor, _ := strings.Cut(link[1], "#")
			if path != "" {
				target = filepath.Join(filepath.Dir(page), path)
			}
			if _, err := os.Stat(target); assert.NoError(t, err, page) && anchor != "" {
				assert.True(t, slices.Contains(anchorsOf(t, target), anchor), "%s links to %s, which has no such heading", page, link[1])
			}
		}
	}
}

func TestTheREADMELinksEveryPage(t *testing.T) {
	readme := proseOf(t, "README.md")
	for _, page := range pagesOf(t, "docs/*.md") {
		assert.True(t, strings.Contains(readme, "("+filepath.ToSlash(page)+")"), page)
	}
}
