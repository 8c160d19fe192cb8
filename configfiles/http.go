package configfiles

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"net/url"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// OriginHeader is the HTTP header that carries a recording's origin beside its table.
const OriginHeader = "Bucketwarm-Origin"

// wholeRecording is the media type of a body with two parts: the origin file and the table. The own
// list and the times travel only in it, since proxies refuse headers of more than a few kilobytes.
const wholeRecording = "multipart/mixed"

// Header is the value of [OriginHeader]: the runs and the origin, less its own list, as one line of JSON.
func (r Recording) Header() string {
	text, _ := json.Marshal(r) // Strings and whole numbers always encode.
	// JSON leaves one control character as it is, and a header may have none.
	return strings.ReplaceAll(string(text), "\x7f", `\u007f`)
}

// ServeHTTP is the /usage route. It answers with the plain table and [OriginHeader], unless the
// request accepts multipart/mixed. Then the body holds all of r.
func (r Recording) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	contentType := "text/csv"
	body, err := encodeUsage(rowsOf(r.Usage))
	if err == nil && strings.Contains(request.Header.Get("Accept"), wholeRecording) {
		contentType, body, err = r.encodeParts(body)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Vary", "Accept")
	w.Header().Set(OriginHeader, r.Header())
	_, _ = w.Write(body) // An error means that the client has left.
}

func (r Recording) encodeParts(tableText []byte) (contentType string, body []byte, err error) {
	origin, err := r.encodeOrigin(tableKeys{})
	if err != nil || origin == nil {
		return "text/csv", tableText, err
	}
	var buffer bytes.Buffer
	parts := multipart.NewWriter(&buffer)
	add := func(partType string, text []byte) error {
		part, err := parts.CreatePart(textproto.MIMEHeader{"Content-Type": {partType}})
		if err != nil {
			return err
		}
		_, err = part.Write(text)
		return err
	}
	err = errors.Join(add("application/yaml", origin), add("text/csv", tableText), parts.Close())
	return mime.FormatMediaType(wholeRecording, map[string]string{"boundary": parts.Boundary()}), buffer.Bytes(), err
}

// DecodeUsage reads the plain answer of /usage: a table, and the value of [OriginHeader], which may
// be empty. Errors call the source name.
func DecodeUsage(name string, body io.Reader, header string) (Recording, error) {
	var recording Recording
	if header != "" {
		err := json.Unmarshal([]byte(header), &recording)
		if err := errors.Join(err, recording.validate()); err != nil {
			return Recording{}, fmt.Errorf("%s: header %s: %w", name, OriginHeader, err)
		}
	}
	usage, err := decodeTable(name, body)
	if err != nil {
		return Recording{}, err
	}
	recording.Usage = usage
	return recording, nil
}

// usageURL is source as a URL, or nil if it names a file. A bare host means its /usage route.
func usageURL(source string) *url.URL {
	address, err := url.Parse(source)
	if err != nil || address.Scheme != "http" && address.Scheme != "https" {
		return nil
	}
	if address.Path == "" || address.Path == "/" {
		address.Path = "/usage"
	}
	return address
}

// fetchUsage asks a /usage route for the whole recording. An older server gives the plain table.
func fetchUsage(ctx context.Context, client *http.Client, address *url.URL) (Recording, error) {
	name := address.Redacted()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return Recording{}, err
	}
	request.Header.Set("Accept", wholeRecording+", text/csv")
	response, err := client.Do(request)
	if err != nil {
		return Recording{}, err
	}
	defer response.Body.Close() //nolint:errcheck // it was only read
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 200)) // The status says enough without it.
		return Recording{}, fmt.Errorf("%s answered %s %q: want the /usage route of bucketwarm serve or run",
			name, response.Status, reason)
	}
	mediaType, parameters, _ := mime.ParseMediaType(response.Header.Get("Content-Type")) // Any other is a table.
	if mediaType == wholeRecording {
		return decodeParts(name, multipart.NewReader(response.Body, parameters["boundary"]))
	}
	return DecodeUsage(name, response.Body, response.Header.Get(OriginHeader))
}

func decodeParts(name string, parts *multipart.Reader) (Recording, error) {
	part, err := parts.NextPart()
	if err != nil {
		return Recording{}, fmt.Errorf("%s: read the origin: %w", name, err)
	}
	origin, err := table.ReadAll(part, name, yamlfile.MaxBytes)
	if err != nil {
		return Recording{}, err
	}
	document, err := yamlfile.Decode[usageDocument](name, origin)
	if err != nil {
		return Recording{}, err
	}
	part, err = parts.NextPart()
	if err != nil {
		return Recording{}, fmt.Errorf("%s: read the table: %w", name, err)
	}
	usage, err := decodeTable(name, part)
	if err != nil {
		return Recording{}, err
	}
	return document.recording(usage), nil
}
