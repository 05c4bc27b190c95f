package ampparity.testkit;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.Reader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/**
 * These are torch's recorded answers. The jar has what {@code amp-parity vectors} writes with torch
 * 2.10, and one file with what torch 2.13 changes in that.
 *
 * @param leftOut the names of the cases that have no answers here, such as those of the other torch
 * @param versionBound the names of the cases whose answers hold only for this version of torch
 */
record Vectors(
    String torch,
    List<Case> cases,
    List<String> leftOut,
    List<String> versionBound,
    Memory memory) {
  record RecordedCall(JsonObject request, JsonObject answer, String text) {}

  record Case(
      String name,
      String rule,
      List<String> needs,
      List<RecordedCall> steps,
      List<String> without) {}

  record LoopCall(JsonObject request, List<String> needs, String name) {}

  record Loop(List<LoopCall> setUp, List<LoopCall> calls) {}

  record Memory(String name, String rule, List<Integer> rounds, int windows, List<Loop> loops) {}

  private record File(String torch, List<String> without, List<String> leftOut, List<Case> cases) {}

  private record LaterTorch(String torch, Map<String, Changes> files) {}

  private record Changes(
      List<String> removed, List<Case> added, Map<String, List<RecordedCall>> changed) {
    List<Case> appliedTo(List<Case> older) {
      List<Case> cases = new ArrayList<>(older);
      cases.removeIf(each -> removed.contains(each.name()));
      for (Case each : cases) {
        for (RecordedCall later : changed.getOrDefault(each.name(), List.of())) {
          each.steps().replaceAll(call -> call.request().equals(later.request()) ? later : call);
        }
      }
      cases.addAll(added);
      return cases;
    }
  }

  private static final Gson GSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .create();

  static Vectors of(String libtorch) {
    boolean isLater = !libtorch.startsWith("2.10.");
    LaterTorch later = read("torch-2.13.json", LaterTorch.class);
    String torch = later.torch();
    List<Case> cases = new ArrayList<>();
    List<String> leftOut = new ArrayList<>();
    List<String> versionBound = new ArrayList<>();
    for (var entry : later.files().entrySet()) {
      File file = read("vectors/" + entry.getKey(), File.class);
      Changes changes = entry.getValue();
      for (Case c : isLater ? changes.appliedTo(file.cases()) : file.cases()) {
        cases.add(new Case(c.name(), c.rule(), c.needs(), c.steps(), file.without()));
      }
      List<String> added = changes.added().stream().map(Case::name).toList();
      leftOut.addAll(file.leftOut());
      leftOut.addAll(isLater ? changes.removed() : added);
      versionBound.addAll(isLater ? added : changes.removed());
      torch = isLater ? torch : file.torch();
    }
    Memory memory = read("vectors/memory.json", Memory.class);
    return new Vectors(torch, cases, leftOut, versionBound, memory);
  }

  List<String> names() {
    List<String> names = new ArrayList<>(leftOut);
    cases.forEach(each -> names.add(each.name()));
    names.add(memory.name());
    return names;
  }

  private static <T> T read(String name, Class<T> kind) {
    try (Reader reader =
        new InputStreamReader(Vectors.class.getResourceAsStream(name), StandardCharsets.UTF_8)) {
      return GSON.fromJson(reader, kind);
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
