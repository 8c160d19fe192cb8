package yamlfile

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
)

type document struct {
	Name  Text        `yaml:"name"`
	Sizes List[Whole] `yaml:"sizes"`
	Rate  Float       `yaml:"rate"`
}

func TestDecodeReadsWhatPeopleWrite(t *testing.T) {
	got, err := Decode[document]("f", []byte("---\nName: &n 128.0\nSIZES: [*n, 1e+03]\nrate: 0.5\n---\n"), "name")
	if want := (document{"128.0", List[Whole]{128, 1000}, 0.5}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestDecodeNamesLineKeyAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"name: a\nsizes: [1, ~, 3]":       "f:2: sizes is empty: want a number",
		"name: a\nrate:":                  "f:2: rate is empty: want a number",
		"name: a\nsizes: !!null [1.9]":    `f:2: sizes "1.9" is not a whole number`,
		"name: a\nsize: 1":                `f:2: the file has the unknown key "size": want one of name, rate, sizes`,
		"name: a\nNAME: b":                "f:2: the file has the key name twice",
		"rate: 1":                         "f:1: the file lacks name",
		"name: a\n---\nname: b":           "f:3: a second YAML document starts here: keep one",
		"just words":                      "f:1: the file must have the form key: value",
		"name: a\nnovelty: 1\nversion: 9": "f:3: version is 9 and this release reads up to version 2: upgrade bucketwarm",
	} {
		if _, err := Decode[document]("f", []byte(text), "name"); err == nil || err.Error() != want {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestEveryEditBreaksTheSeal(t *testing.T) {
	sealed := Seal([]byte("name: a\nrate: 1\n"))
	if !IsSealed(sealed) || !IsSealed(bytes.ReplaceAll(sealed, []byte("\n"), []byte("\r\n"))) {
		t.Errorf("%q is not sealed", sealed)
	}
	for i := range sealed {
		edited := bytes.Clone(sealed)
		edited[i] = '#'
		if IsSealed(edited) {
			t.Errorf("%q is sealed", edited)
		}
	}
}

func TestKeepCommentsLosesNone(t *testing.T) {
	const (
		old = `# title
---
name: "a # b" # beside the name
sizes:
# above 2
- 2 # beside 2
- 3 # beside what goes
gone: it's # beside a key that goes
# last`
		text = "version: 2\nname: 'a # b'\nsizes:\n  - 1\n  - 2\n"
		want = `# title
version: 2 # beside a key that goes
name: 'a # b' # beside the name
sizes: # beside what goes
  - 1
  # above 2
  - 2 # beside 2
# last
`
	)
	got := KeepComments([]byte(old), []byte(text))
	again := KeepComments(got, []byte(text))
	if string(got) != want || string(again) != want {
		t.Errorf("got\n%s\nand then\n%s", got, strings.TrimSpace(string(again)))
	}
}
