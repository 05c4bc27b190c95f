package ampparity.training;

import java.util.List;
import java.util.Set;
import java.util.function.Consumer;

/** This is a valid graph, ready for a {@link Frame} with that many slots. It never changes. */
record Graph(Branch start, int slots) {
  /** It ends in a switch or a return. Of the slots before it, it reads only those it needs. */
  record Branch(List<Node> nodes, Set<Integer> needs) {}

  /** No later node reads the slots that it has spent. */
  record Node(String op, Place place, Consumer<Frame> action, List<Integer> spent) {}

  /** This is where a node was in Python. Either part may be empty. */
  record Place(String module, String line) {
    static final Place UNKNOWN = new Place("", "");

    @Override
    public String toString() {
      return (module.isEmpty() ? "the model" : module) + (line.isEmpty() ? "" : " (" + line + ")");
    }
  }
}
