// Package kubernetes checks the example manifests against the Kubernetes API's types, and the alert
// rules with Prometheus's own tool. It is a module of its own, so that bucketwarm depends on neither.
package kubernetes

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"slices"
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
	err := errors.Join(appsv1.AddToScheme(scheme), batchv1.AddToScheme(scheme), corev1.AddToScheme(scheme))
	if err != nil {
		return nil, err
	}
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	object, _, err := decoder.Decode([]byte(document), nil, nil)
	return object, err
}

// find decodes every object of a file, and returns the first of type T.
func find[T runtime.Object](t *testing.T, path string) T {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var found []T
	for document := range strings.SplitSeq(string(text), "\n---\n") {
		object, err := decode(document)
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		if wanted, ok := object.(T); ok {
			found = append(found, wanted)
		}
	}
	if len(found) == 0 {
		t.Fatalf("%s has no %v", path, reflect.TypeFor[T]())
	}
	return found[0]
}

// flag returns the value of a flag in a container's command.
func flag(container corev1.Container, name string) string {
	for _, argument := range container.Command {
		if value, found := strings.CutPrefix(argument, name+"="); found {
			return value
		}
	}
	return ""
}

func TestDecodingIsStrict(t *testing.T) {
	_, err := decode("apiVersion: v1\nkind: Service\nspec: {clusterIp: None}")
	if !runtime.IsStrictDecodingError(err) {
		t.Errorf("a misspelt field gave %v", err)
	}
}

// checkPod checks what every pod has in common. claimed are the volumes that the pod does not list.
func checkPod(t *testing.T, pod corev1.PodSpec, claimed ...string) {
	t.Helper()
	volumes := claimed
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

func TestTheServerIsProbedAndStoppedThroughBucketwarm(t *testing.T) {
	for _, path := range []string{"server.yaml", "pinned.yaml"} {
		set := find[*appsv1.StatefulSet](t, path)
		pod := set.Spec.Template.Spec
		checkPod(t, pod, set.Spec.VolumeClaimTemplates[0].Name)

		engine := pod.Containers[0]
		grace, err := time.ParseDuration(flag(engine, "--grace"))
		if err != nil || grace.Seconds() >= float64(*pod.TerminationGracePeriodSeconds) {
			t.Errorf("%s: a grace of %v leaves no time to save: %v", path, grace, err)
		}
		addresses := map[string]string{}
		for _, port := range engine.Ports {
			addresses[port.Name] = fmt.Sprintf(":%d", port.ContainerPort)
		}
		for _, probe := range []*corev1.Probe{engine.StartupProbe, engine.ReadinessProbe, engine.LivenessProbe} {
			if addresses[probe.HTTPGet.Port.StrVal] != flag(engine, "--admin-addr") {
				t.Errorf("%s: the probe of %s does not ask the admin address", path, probe.HTTPGet.Path)
			}
		}
	}
}

func TestThePodHasWhatIntelsQuickStartGivesIt(t *testing.T) {
	pod := find[*appsv1.StatefulSet](t, "server.yaml").Spec.Template.Spec
	engine := pod.Containers[0]
	if !pod.HostIPC || !slices.Contains(engine.SecurityContext.Capabilities.Add, "SYS_NICE") {
		t.Error("the pod lacks hostIPC or SYS_NICE")
	}
	for _, name := range []corev1.ResourceName{"habana.ai/gaudi", "memory", "hugepages-2Mi"} {
		if _, limited := engine.Resources.Limits[name]; !limited {
			t.Errorf("the engine is given no %s", name)
		}
	}
}

func TestEveryReplicaCanWriteToTheAutoFolder(t *testing.T) {
	pod := find[*appsv1.StatefulSet](t, "server.yaml").Spec.Template.Spec
	claim := find[*corev1.PersistentVolumeClaim](t, "server.yaml")
	engine := pod.Containers[0]
	i := slices.IndexFunc(engine.VolumeMounts, func(mount corev1.VolumeMount) bool {
		return mount.MountPath == flag(engine, "--auto") && !mount.ReadOnly
	})
	if i < 0 {
		t.Fatal("the folder is not a writable mount")
	}
	isTheClaim := func(volume corev1.Volume) bool {
		source := volume.PersistentVolumeClaim
		return volume.Name == engine.VolumeMounts[i].Name && source != nil && source.ClaimName == claim.Name
	}
	if !slices.ContainsFunc(pod.Volumes, isTheClaim) || !slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany) {
		t.Error("the folder is not on a volume that the replicas share")
	}
}

// Each file stands alone, so that it can be applied as it is. This keeps them from drifting apart.
func TestTheTwoServersDifferOnlyInWhereTheBucketsComeFrom(t *testing.T) {
	withoutBuckets := func(path string) *appsv1.StatefulSet {
		set := find[*appsv1.StatefulSet](t, path)
		pod := &set.Spec.Template.Spec
		engine := &pod.Containers[0]
		pod.Volumes = slices.DeleteFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == "buckets" })
		engine.VolumeMounts = slices.DeleteFunc(engine.VolumeMounts, func(m corev1.VolumeMount) bool {
			return m.Name == "buckets"
		})
		engine.Command = slices.DeleteFunc(engine.Command, func(argument string) bool {
			return argument == "--strict" || strings.HasPrefix(argument, "--auto=")
		})
		engine.Env = slices.DeleteFunc(engine.Env, func(variable corev1.EnvVar) bool {
			return variable.Name == "VLLM_HPU_BUCKET_CFG" || variable.Name == "BUCKETWARM_RECORD"
		})
		return set
	}
	auto, pinned := withoutBuckets("server.yaml"), withoutBuckets("pinned.yaml")
	if !reflect.DeepEqual(auto, pinned) {
		t.Errorf("server.yaml has\n%v\nand pinned.yaml\n%v", auto, pinned)
	}
}

func TestThePlanAsksEveryReplica(t *testing.T) {
	set := find[*appsv1.StatefulSet](t, "pinned.yaml")
	pod := find[*batchv1.Job](t, "plan.yaml").Spec.Template.Spec
	checkPod(t, pod)
	for i := range *set.Spec.Replicas {
		url := fmt.Sprintf("http://%s-%d.%s:9090/usage", set.Name, i, set.Spec.ServiceName)
		if !slices.Contains(pod.InitContainers[0].Command, url) {
			t.Errorf("merge does not ask %s", url)
		}
	}
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool, err := exec.LookPath("promtool")
	if err != nil {
		t.Skip("needs Prometheus's promtool in PATH")
	}
	output, err := exec.CommandContext(t.Context(), promtool, "test", "rules", "alerts.test.yml").CombinedOutput()
	if err != nil {
		t.Errorf("%v:\n%s", err, output)
	}
}
