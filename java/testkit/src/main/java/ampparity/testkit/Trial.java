package ampparity.testkit;

import ampparity.testkit.KnownFailures.Place;
import com.google.gson.JsonObject;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;

/** One case, with torch's values and a port's after each call. */
final class Trial {
  record Difference(Place place, String torch, String wanted, String got) {}

  /** Each field of an answer, and the feature with which a port has it. */
  private static final Map<String, List<String>> FIELDS =
      Map.of(
          "", List.of("rejected", "output", "unreadable", "dtypes"),
          "scaler", List.of("parameters", "gradients", "scale"),
          "state", List.of("state"),
          "autocast", List.of("autocast"),
          "steps", List.of("steps", "stepped_on", "optimizer_state"),
          "aliases", List.of("buffer", "loss_changed"));

  final Vectors.Case named;
  final List<JsonObject> answers;
  private final Set<String> fields = new HashSet<>();

  Trial(Vectors.Case named, Subject subject) {
    this.named = named;
    answers = subject.run(named.steps().stream().map(Vectors.Step::request).toList());
    FIELDS.forEach(
        (feature, its) ->
            fields.addAll(feature.isEmpty() || subject.offers.contains(feature) ? its : List.of()));
    fields.removeAll(named.without());
  }

  /** From torch's values, or from the pinned ones where there are any. */
  List<Difference> differences(Map<Place, String> pins) {
    List<Difference> found = new ArrayList<>();
    for (int call = 1; call <= answers.size(); call++) {
      Map<String, String> right = Values.in(named.steps().get(call - 1).answer(), fields);
      Map<String, String> given = Values.in(answers.get(call - 1), fields);
      Set<String> paths = new TreeSet<>(right.keySet());
      paths.addAll(given.keySet());
      for (Place pinned : pins.keySet()) {
        if (pinned.call() == call && !named.without().contains(pinned.path().split("\\.", 2)[0])) {
          paths.add(pinned.path());
        }
      }
      for (String path : paths) {
        Place place = new Place(call, path);
        String torch = right.getOrDefault(path, Values.ABSENT);
        String got = given.getOrDefault(path, Values.ABSENT);
        if (!got.equals(pins.getOrDefault(place, torch))) {
          found.add(new Difference(place, torch, pins.getOrDefault(place, torch), got));
        }
      }
    }
    return found;
  }

  /** What differs, and at which kind of call. */
  String symptomOf(Difference difference) {
    JsonObject request = named.steps().get(difference.place().call() - 1).request();
    return request.get("op").getAsString() + " " + difference.place().path().split("\\.", 2)[0];
  }
}
