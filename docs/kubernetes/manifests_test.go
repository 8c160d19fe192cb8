// Package kubernetes checks the example manifests against the Kubernetes API's types. It is a module
// of its own, so that bucketwarm does not depend on those.
package kubernetes

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

// decode refuses unknown, misspelt and repeated fields, as the API server does.
func decode(document string) (runtime.Object, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(appsv1.AddToScheme(scheme), batchv1.AddToScheme(scheme), corev1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	object, _, err := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer().Decode([]byte(document), nil, nil)
	return object, err
}

func load(t *testing.T, path string) (objects []runtime.Object) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for document := range strings.SplitSeq(string(text), "\n---\n") {
		object, err := decode(document)
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		objects = append(objects, object)
	}
	return objects
}

func TestDecodingIsStrict(t *testing.T) {
	if _, err := decode("apiVersion: v1\nkind: Service\nspec: {clusterIp: None}"); !runtime.IsStrictDecodingError(err) {
		t.Errorf("a misspelt field gave %v", err)
	}
}

func checkPod(t *testing.T, pod corev1.PodSpec, volumes ...string) {
	t.Helper()
	for _, volume := range pod.Volumes {
		volumes = append(volumes, volume.Name)
	}
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		if !*container.SecurityContext.ReadOnlyRootFilesystem {
			t.Errorf("%s has a writable root", container.Name)
		}
		for _, mount := range container.VolumeMounts {
			if !slices.Contains(volumes, mount.Name) {
				t.Errorf("%s mounts %s, which is no volume", container.Name, mount.Name)
			}
		}
	}
}

func TestServer(t *testing.T) {
	set := load(t, "server.yaml")[0].(*appsv1.StatefulSet)
	pod := set.Spec.Template.Spec
	checkPod(t, pod, set.Spec.VolumeClaimTemplates[0].Name)

	engine := pod.Containers[0]
	flags := map[string]string{}
	for _, arg := range engine.Command {
		name, value, _ := strings.Cut(arg, "=")
		flags[name] = value
	}
	if grace, err := time.ParseDuration(flags["--grace"]); err != nil || grace.Seconds() >= float64(*pod.TerminationGracePeriodSeconds) {
		t.Errorf("a grace of %v leaves no time to save: %v", grace, err)
	}
	for _, probe := range []*corev1.Probe{engine.StartupProbe, engine.ReadinessProbe, engine.LivenessProbe} {
		if !slices.ContainsFunc(engine.Ports, func(port corev1.ContainerPort) bool {
			return port.Name == probe.HTTPGet.Port.StrVal && ":"+strconv.Itoa(int(port.ContainerPort)) == flags["--admin-addr"]
		}) {
			t.Errorf("the probe of %s does not ask the admin address", probe.HTTPGet.Path)
		}
	}
}

func TestThePlanAsksEveryReplica(t *testing.T) {
	set := load(t, "server.yaml")[0].(*appsv1.StatefulSet)
	pod := load(t, "plan.yaml")[0].(*batchv1.Job).Spec.Template.Spec
	checkPod(t, pod)
	for i := range int(*set.Spec.Replicas) {
		if url := "http://" + set.Name + "-" + strconv.Itoa(i) + "." + set.Spec.ServiceName + ":9090/usage"; !slices.Contains(pod.InitContainers[0].Command, url) {
			t.Errorf("merge does not ask %s", url)
		}
	}
}
