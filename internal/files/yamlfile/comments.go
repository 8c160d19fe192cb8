package yamlfile

import (
	"strings"

	"gopkg.in/yaml.v3"
)

// KeepComments returns the text that [Encode] gave, with every comment of an old version of the
// file. A comment stays above or beside the key or list item that it was written for. If that is
// gone, it moves to the enclosing key.
//
// It works on lines, because yaml.v3 loses comments in some places.
func KeepComments(old, text []byte) []byte {
	lineOf := map[string]int{}
	for _, p := range placesIn(text) {
		lineOf[p.path] = p.line
	}
	// newLine has, for each line of old on which a key or item starts, its line in text.
	newLine := map[int]int{}
	for _, p := range placesIn(old) {
		if _, taken := newLine[p.line]; !taken {
			newLine[p.line] = nearest(lineOf, p.path)
		}
	}

	above, beside := map[int][]string{}, map[int][]string{}
	var waiting []string // comments that have not yet met the line that they stand above
	heading := true
	for i, line := range strings.Split(string(old), "\n") {
		comment, alone := commentOn(line)
		target, found := newLine[i+1]
		if comment != "" && found && !alone {
			beside[target] = append(beside[target], comment)
		} else if comment != "" {
			waiting = append(waiting, comment)
		}
		if !found {
			continue
		}
		if heading {
			target, heading = 1, false
		}
		above[target] = append(above[target], waiting...)
		waiting = nil
	}

	var out strings.Builder
	for i, line := range strings.Split(strings.TrimSuffix(string(text), "\n"), "\n") {
		indent := line[:len(line)-len(strings.TrimLeft(line, " "))]
		for _, comment := range above[i+1] {
			out.WriteString(indent + comment + "\n")
		}
		out.WriteString(strings.Join(append([]string{line}, beside[i+1]...), " ") + "\n")
	}
	for _, comment := range waiting {
		out.WriteString(comment + "\n")
	}
	return []byte(out.String())
}

// place is a key or a list item, with a path that names it in any version of the file.
type place struct {
	path string
	line int
}

// placesIn lists the places of a document, each before those inside it.
func placesIn(text []byte) []place {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil || len(document.Content) == 0 {
		return nil
	}
	return appendPlaces(nil, "", document.Content[0])
}

func appendPlaces(places []place, path string, node *yaml.Node) []place {
	for i, child := range node.Content {
		if node.Kind == yaml.SequenceNode {
			places = append(places, place{path + "/" + itemName(child), child.Line})
		} else if i%2 == 0 {
			inner := path + "/" + strings.ToLower(child.Value)
			places = append(places, place{inner, child.Line})
			places = appendPlaces(places, inner, node.Content[i+1])
		}
	}
	return places
}

// itemName names an item of a list by its values, since its position changes.
func itemName(item *yaml.Node) string {
	values := []string{item.Value}
	for _, child := range item.Content {
		values = append(values, child.Value)
	}
	return strings.Join(values, " ")
}

// nearest returns the line of path, or else of the closest place that encloses it.
func nearest(lineOf map[string]int, path string) int {
	for path != "" {
		if line, found := lineOf[path]; found {
			return line
		}
		path = path[:strings.LastIndexByte(path, '/')]
	}
	return 1
}

// commentOn returns the comment on a line, if it has one, and whether the line holds nothing else.
func commentOn(line string) (comment string, alone bool) {
	line = strings.TrimSpace(line)
	var quote byte    // the quotation mark that is open
	last := byte(':') // the last byte that is not a space
	for i := 0; i < len(line); i++ {
		c := line[i]
		switch {
		case quote == '"' && c == '\\', quote == '\'' && strings.HasPrefix(line[i:], "''"):
			i++ // The next byte is escaped.
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
		case (c == '"' || c == '\'') && strings.IndexByte(":-[{,", last) >= 0:
			quote = c
		case c == '#' && (i == 0 || line[i-1] == ' ' || line[i-1] == '\t'):
			return line[i:], i == 0
		}
		if c != ' ' && c != '\t' {
			last = c
		}
	}
	return "", false
}
