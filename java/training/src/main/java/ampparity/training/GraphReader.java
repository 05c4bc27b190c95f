package ampparity.training;

import ampparity.amp.Autocast;
import ampparity.training.Arguments.Kind;
import ampparity.training.AtenOperator.SchemaType;
import ampparity.training.Graph.Branch;
import ampparity.training.Graph.Node;
import ampparity.training.Graph.Place;
import com.google.gson.JsonPrimitive;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.BiFunction;
import java.util.function.BinaryOperator;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueArrayRef;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.MemoryFormat;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Validates a graph of docs/formats.md, and gives each node its action. It runs none of them. */
final class GraphReader {
  private final Arguments arguments;
  private final List<Place> places;
  private int openRegions;

  private GraphReader(Arguments arguments, List<Place> places) {
    this.arguments = arguments;
    this.places = places;
  }

  static Graph read(Field nodes, Arguments arguments, List<Place> places) {
    Branch start = new GraphReader(arguments, places).branch(nodes);
    return new Graph(start, arguments.mostSlots());
  }

  private Branch branch(Field list) {
    List<Field> fields = list.items();
    list.require(!fields.isEmpty(), "must end in a return or a switch");
    int slotsBefore = arguments.slots();
    List<Consumer<Frame>> actions = new ArrayList<>();
    List<Set<Integer>> touched = new ArrayList<>();
    for (Field node : fields.subList(0, fields.size() - 1)) {
      actions.add(action(node));
      touched.add(arguments.takeTouched());
    }
    Set<Integer> needed = new HashSet<>();
    Node[] nodes = new Node[fields.size()];
    nodes[actions.size()] = ending(fields.get(actions.size()), needed);
    // From the end, the first node to touch a slot is the last to need it.
    for (int i = actions.size() - 1; i >= 0; i--) {
      touched.get(i).removeIf(slot -> !needed.add(slot));
      nodes[i] = node(fields.get(i), actions.get(i), List.copyOf(touched.get(i)));
    }
    needed.removeIf(slot -> slot >= slotsBefore);
    return new Branch(List.of(nodes), needed);
  }

  private Node node(Field node, Consumer<Frame> action, List<Integer> spent) {
    Field at = node.get("at");
    Place place = at.isNull() ? Place.UNKNOWN : places.get(at.index(places.size()));
    return new Node(node.get("op").text(), place, action, spent);
  }

  /** Adds the slots that it and its cases read. */
  private Node ending(Field node, Set<Integer> needed) {
    String op = node.get("op").text();
    node.require(op.equals("return") || op.equals("switch"), "must be a return or a switch");
    results(node);
    Consumer<Frame> action = op.equals("return") ? returning(node) : switching(node, needed);
    needed.addAll(arguments.takeTouched());
    return node(node, action, List.of());
  }

  private Consumer<Frame> returning(Field node) {
    node.require(openRegions == 0, "leaves a region open");
    List<Function<Frame, Tensor>> tensors =
        node.get("args").items().stream().map(arguments::tensor).toList();
    List<String> names = node.get("names").items().stream().map(Field::text).toList();
    node.require(!tensors.isEmpty(), "must return a tensor");
    node.require(
        names.size() == tensors.size() && new HashSet<>(names).size() == names.size(),
        "must have another name for each tensor");
    return frame -> frame.finish(names, tensors.stream().map(it -> it.apply(frame)).toList());
  }

  private Consumer<Frame> switching(Field node, Set<Integer> needed) {
    Function<Frame, Object> subject = arguments.number(args(node, 1).get(0));
    needed.addAll(arguments.takeTouched());
    Map<Object, Branch> cases = new LinkedHashMap<>();
    int regionsHere = openRegions;
    for (Field one : node.get("cases").items()) {
      openRegions = regionsHere;
      Branch branch = arguments.apart(() -> branch(one.get("nodes")));
      needed.addAll(branch.needs());
      one.require(cases.put(Literals.number(one.get("equals")), branch) == null, "comes twice");
    }
    node.require(!cases.isEmpty(), "must have a case");
    Condition condition = Condition.of(node, cases.keySet());
    return frame -> frame.goOnWith(cases.get(condition.meet(subject.apply(frame))));
  }

  private Consumer<Frame> action(Field node) {
    Field op = node.get("op");
    return switch (op.text()) {
      case "size" -> ofDimension(node, Tensor::size);
      case "stride" -> ofDimension(node, Tensor::stride);
      case "rank" -> fact(node, 1, (tensor, frame) -> tensor.dim());
      case "numel" -> fact(node, 1, (tensor, frame) -> tensor.numel());
      case "address" -> fact(node, 1, (tensor, frame) -> addressOf(tensor));
      case "requires_grad" -> fact(node, 1, (tensor, frame) -> tensor.requires_grad());
      case "is_contiguous" -> contiguity(node);
      case "data" -> data(node);
      case "set_data" -> settingData(node);
      case "set_requires_grad" -> settingRequiresGrad(node);
      case "slice" -> slice(node);
      case "length" -> length(node);
      case "get" -> item(node);
      case "enter" -> entering(node);
      case "exit" -> leaving(node);
      case "gradients" -> switchingGradients(node);
      case "check" -> check(node);
      case "return", "switch" -> throw node.invalid("must be the last of its list");
      default -> op.text().contains("::") ? aten(node, AtenOperator.named(op)) : arithmetic(node);
    };
  }

  private AtenCall aten(Field node, AtenOperator operator) {
    List<Function<Frame, IValue>> given = arguments.of(operator, node.get("args"));
    Kind[] kinds = operator.results().stream().map(type -> kindOf(node, type)).toArray(Kind[]::new);
    return new AtenCall(operator, given, results(node, kinds));
  }

  private static Kind kindOf(Field node, SchemaType result) {
    return switch (result.toString()) {
      case "Tensor" -> Kind.TENSOR;
      case "Tensor[]" -> Kind.LIST;
      case "int", "float", "bool", "Scalar" -> Kind.NUMBER;
      default -> throw node.invalid("returns a " + result + ", which a graph cannot hold");
    };
  }

  private Consumer<Frame> arithmetic(Field node) {
    Field op = node.get("op");
    UnaryOperator<Object> unary = Arithmetic.UNARY.get(op.text());
    if (unary != null) {
      return computing(node, arguments.number(args(node, 1).get(0)).andThen(unary));
    }
    BinaryOperator<Object> binary = Arithmetic.BINARY.get(op.text());
    op.require(binary != null, "is " + op.quoted() + ", which is not allowed");
    Function<Frame, Object> left = arguments.number(args(node, 2).get(0));
    Function<Frame, Object> right = arguments.number(args(node, 2).get(1));
    return computing(node, frame -> binary.apply(left.apply(frame), right.apply(frame)));
  }

  private Consumer<Frame> fact(Field node, int count, BiFunction<Tensor, Frame, Object> fact) {
    Function<Frame, Tensor> tensor = arguments.tensor(args(node, count).get(0));
    return computing(node, frame -> fact.apply(tensor.apply(frame), frame));
  }

  private Consumer<Frame> ofDimension(Field node, BiFunction<Tensor, Long, Object> fact) {
    Function<Frame, Long> dimension = integer(args(node, 2).get(1));
    return fact(node, 2, (tensor, frame) -> fact.apply(tensor, dimension.apply(frame)));
  }

  /** Some models choose a kernel by a tensor's alignment. */
  private static long addressOf(Tensor tensor) {
    var data = tensor.const_data_ptr();
    return data == null ? 0 : data.address();
  }

  private Consumer<Frame> contiguity(Field node) {
    MemoryFormat format = Literals.read(args(node, 2).get(1), MemoryFormat.class);
    return fact(node, 2, (tensor, frame) -> tensor.is_contiguous(format));
  }

  private Consumer<Frame> data(Field node) {
    Function<Frame, Tensor> tensor = arguments.tensor(args(node, 1).get(0));
    int slot = results(node, Kind.TENSOR).get(0);
    return frame -> {
      try (Tensor data = tensor.apply(frame).variable_data()) {
        frame.setTensor(slot, data);
      }
    };
  }

  private Consumer<Frame> settingData(Field node) {
    Function<Frame, Tensor> target = arguments.tensor(args(node, 2).get(0));
    Function<Frame, Tensor> data = arguments.tensor(args(node, 2).get(1));
    results(node);
    return frame -> target.apply(frame).set_data(data.apply(frame));
  }

  private Consumer<Frame> settingRequiresGrad(Field node) {
    Function<Frame, Tensor> target = arguments.tensor(args(node, 2).get(0));
    Function<Frame, Long> flag = integer(args(node, 2).get(1));
    results(node);
    return frame -> target.apply(frame).set_requires_grad(flag.apply(frame) != 0);
  }

  /** A view would add a node to the backward pass, and could change the order of its sums. */
  private Consumer<Frame> slice(Field node) {
    List<Field> args = args(node, 5);
    Function<Frame, Tensor> tensor = arguments.tensor(args.get(0));
    Function<Frame, Long> dimension = integer(args.get(1));
    Function<Frame, Long> start = integer(args.get(2));
    Function<Frame, Long> stop = integer(args.get(3));
    Function<Frame, Long> step = integer(args.get(4));
    Field op = new Field(new JsonPrimitive("aten::slice.Tensor"), node, "op");
    AtenCall call = aten(node, AtenOperator.named(op));
    return frame -> {
      if (start.apply(frame) == 0
          && step.apply(frame) == 1
          && stop.apply(frame) >= tensor.apply(frame).size(dimension.apply(frame))) {
        frame.setCopy(call.slots().get(0), call.arguments().get(0).apply(frame));
      } else {
        call.accept(frame);
      }
    };
  }

  private Consumer<Frame> length(Field node) {
    Function<Frame, IValue> list = arguments.cell(args(node, 1).get(0), Kind.LIST);
    return computing(node, frame -> list.apply(frame).toListRef().size());
  }

  private Consumer<Frame> item(Field node) {
    Function<Frame, IValue> list = arguments.cell(args(node, 2).get(0), Kind.LIST);
    Function<Frame, Long> index = integer(args(node, 2).get(1));
    int slot = results(node, Kind.TENSOR).get(0);
    return frame -> {
      IValueArrayRef items = list.apply(frame).toListRef();
      long wanted = index.apply(frame);
      if (wanted < -items.size() || wanted >= items.size()) {
        throw new IllegalArgumentException("a list of " + items.size() + " has no item " + wanted);
      }
      frame.setCopy(slot, items.at(Math.floorMod(wanted, items.size())));
    };
  }

  private Consumer<Frame> entering(Field node) {
    List<Field> args = args(node, 4);
    DeviceType device =
        args.get(0).isNull() ? DeviceType.CPU : args.get(0).oneOf(Literals.DEVICES_WITH_AUTOCAST);
    ScalarType dtype = args.get(1).isNull() ? null : Literals.read(args.get(1), ScalarType.class);
    boolean enabled = args.get(2).truth();
    Boolean cache = args.get(3).isNull() ? null : args.get(3).truth();
    results(node);
    openRegions++;
    return frame -> frame.regions.push(Autocast.open(device, dtype, enabled, cache));
  }

  private Consumer<Frame> leaving(Field node) {
    args(node, 0);
    results(node);
    node.require(openRegions-- > 0, "closes a region that is not open");
    return frame -> frame.regions.pop().close();
  }

  private Consumer<Frame> switchingGradients(Field node) {
    boolean enabled = args(node, 1).get(0).truth();
    results(node);
    return frame -> GradMode.set_enabled(enabled);
  }

  private Consumer<Frame> check(Field node) {
    Function<Frame, Object> subject = arguments.number(args(node, 2).get(0));
    Condition condition = Condition.of(node, Set.of(Literals.number(args(node, 2).get(1))));
    results(node);
    return frame -> condition.meet(subject.apply(frame));
  }

  private Function<Frame, Long> integer(Field field) {
    field.require(!field.has("float"), "must be an integer");
    return arguments.number(field).andThen(Arithmetic::integer);
  }

  private Consumer<Frame> computing(Field node, Function<Frame, Object> number) {
    int slot = results(node, Kind.NUMBER).get(0);
    return frame -> frame.setNumber(slot, number.apply(frame));
  }

  private static List<Field> args(Field node, int count) {
    List<Field> args = node.get("args").items();
    node.require(args.size() == count, "must have " + count + " arguments");
    return args;
  }

  /** Defines them, so it comes after the node's arguments are read. Returns their slots. */
  private List<Integer> results(Field node, Kind... kinds) {
    List<Field> out = node.get("out").items();
    node.require(out.size() == kinds.length, "must have " + kinds.length + " results");
    List<Integer> slots = new ArrayList<>();
    for (Kind kind : kinds) {
      slots.add(arguments.define(out.get(slots.size()), kind));
    }
    return slots;
  }
}
